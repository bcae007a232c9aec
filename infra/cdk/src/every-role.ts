import {
  type AddToPrincipalPolicyResult,
  type IRole,
  type PolicyStatement,
  PrincipalBase,
  PrincipalPolicyFragment,
} from "aws-cdk-lib/aws-iam";
import { DependencyGroup } from "constructs";

/** Several roles of one account, which take each grant together. */
export class EveryRole extends PrincipalBase {
  readonly policyFragment: PrincipalPolicyFragment;
  override readonly principalAccount: string;
  private readonly roles: IRole[];

  constructor(roles: IRole[], account: string) {
    super();
    this.roles = roles;
    this.principalAccount = account;
    this.policyFragment = new PrincipalPolicyFragment({ AWS: roles.map((role) => role.roleArn) });
  }

  override addToPrincipalPolicy(statement: PolicyStatement): AddToPrincipalPolicyResult {
    const policies = this.roles.flatMap(
      (role) => role.addToPrincipalPolicy(statement).policyDependable ?? [],
    );
    return { statementAdded: true, policyDependable: new DependencyGroup(...policies) };
  }

  dedupeString(): undefined {
    return undefined;
  }
}
