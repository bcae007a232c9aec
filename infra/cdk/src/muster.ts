import { Annotations, type CfnResource, Stack, Token } from "aws-cdk-lib";
import { Alarm, type CfnAlarm, type IAlarm } from "aws-cdk-lib/aws-cloudwatch";
import { ArnPrincipal, type IPrincipal, type IRole, Role } from "aws-cdk-lib/aws-iam";
import {
  type CfnFunction,
  type CfnLayerVersion,
  Code,
  type IFunction,
  Function as LambdaFunction,
} from "aws-cdk-lib/aws-lambda";
import { type ISecret, Secret } from "aws-cdk-lib/aws-secretsmanager";
import type { ITopic } from "aws-cdk-lib/aws-sns";
import { CfnInclude } from "aws-cdk-lib/cloudformation-include";
import { Construct } from "constructs";
import { EveryRole } from "./every-role";
import { render } from "./rendering";
import { functionCode, type Source } from "./source";

export interface MusterProps {
  /** The path of `muster.toml`. */
  readonly config: string;
  /** Where the functions come from. */
  readonly source: Source;
  /** A topic of this app that hears of alarms, besides `stack.alarm_topic`. */
  readonly alarmTopic?: ITopic;
}

/**
 * The resources that `muster synth` renders, under the same logical ids and outputs as with SAM.
 * They are named after the stack, so a stack holds one of these.
 */
export class Muster extends Construct {
  /** Append `/FORGE` for a forge's webhook. */
  readonly webhookUrl: string;
  readonly clusterName: string;
  readonly webhookFunction: IFunction;
  readonly reconcilerFunction: IFunction;
  /** The role of jobs in pools on ECS with no `task_role`. Every such job can do whatever it is granted. */
  readonly taskRole: IRole;
  /** The role of each MicroVM pool's jobs, by the pool's name. A pool with a `task_role` has none. */
  readonly microvmRoles: Record<string, IRole>;
  /** The role with which ECS pulls a pool's images and reads its secrets, by the pool's name. */
  readonly executionRoles: Record<string, IRole>;
  /** Passes a grant on to each of `executionRoles`. */
  readonly executionRole: IPrincipal;
  /** The forges' credentials, written by `muster connect`. */
  readonly secret: ISecret;
  readonly alarms: IAlarm[];
  private readonly template: CfnInclude;

  constructor(scope: Construct, id: string, props: MusterProps) {
    super(scope, id);
    const stack = Stack.of(this);
    const sharesStack = (other: Construct) => other instanceof Muster && Stack.of(other) === stack;
    if (stack.node.findAll().filter(sharesStack).length > 1) {
      throw new Error(
        `stack ${stack.node.path} already holds a Muster; add pools to it, or use a second stack`,
      );
    }

    const { settings, templateFile, bundle, alarms, poolRoles } = render(props.config, props.source);
    if (!Token.isUnresolved(stack.stackName) && stack.stackName !== settings.StackName) {
      Annotations.of(this).addWarningV2(
        "muster:stackName",
        `muster's commands will look for stack ${settings.StackName}; set stack.name to "${stack.stackName}" in ${props.config}`,
      );
    }
    this.template = new CfnInclude(this, "Resources", { templateFile });

    const code = functionCode(props.source, settings.FunctionArchitecture);
    this.webhookFunction = this.deployFunction("WebhookFunction", code.webhook);
    this.reconcilerFunction = this.deployFunction("ReconcilerFunction", code.reconciler);
    const layer = this.resource<CfnLayerVersion>("ConfigLayer");
    layer.content = upload(layer, Code.fromAsset(bundle));

    this.alarms = alarms.map((name) => {
      const alarm = this.resource<CfnAlarm>(name);
      if (props.alarmTopic) alarm.alarmActions = [...(alarm.alarmActions ?? []), props.alarmTopic.topicArn];
      return Alarm.fromAlarmArn(this, name, alarm.attrArn);
    });
    const byPool = (ids: [string, string][]) =>
      Object.fromEntries(ids.map(([pool, id]) => [pool, this.role(id)]));
    this.taskRole = this.role("TaskRole");
    this.microvmRoles = byPool(poolRoles("MicrovmRole"));
    this.executionRoles = byPool(poolRoles("ExecutionRole"));
    this.executionRole = new EveryRole(Object.values(this.executionRoles), stack.account);
    this.secret = Secret.fromSecretCompleteArn(this, "Secret", this.resource("Secret").ref);
    this.clusterName = this.resource("RunnerCluster").ref;
    this.webhookUrl = `${this.resource("Api").getAtt("ApiEndpoint")}/webhook`;
  }

  /** Any resource, by the logical id that `muster synth` prints. */
  resource<T extends CfnResource = CfnResource>(logicalId: string): T {
    return this.template.getResource(logicalId) as T;
  }

  private role(logicalId: string): IRole {
    const resource = this.resource(logicalId);
    const role = Role.fromRoleName(this, logicalId, resource.ref);
    // A pool's role has a path, which an ARN that is made from its name would lack.
    const roleArn = resource.getAtt("Arn").toString();
    return Object.assign(role, { roleArn, policyFragment: new ArnPrincipal(roleArn).policyFragment });
  }

  private deployFunction(logicalId: string, code: Code): IFunction {
    const resource = this.resource<CfnFunction>(logicalId);
    resource.code = upload(resource, code);
    const attributes = { functionArn: resource.attrArn, sameEnvironment: true };
    return LambdaFunction.fromFunctionAttributes(this, logicalId, attributes);
  }
}

function upload(owner: Construct, code: Code) {
  const location = code.bind(owner).s3Location;
  if (!location) throw new Error(`the code of ${owner.node.id} must be an asset or an S3 object`);
  return {
    s3Bucket: location.bucketName,
    s3Key: location.objectKey,
    s3ObjectVersion: location.objectVersion,
  };
}
