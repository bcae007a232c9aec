import { readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { FileSystem } from "aws-cdk-lib";
import { runMuster, type Source } from "./source";

interface Resource {
  Type: string;
  Properties: Record<string, unknown>;
  Metadata?: Record<string, string>;
}

interface Template {
  Metadata: { Muster: Settings };
  Resources: Record<string, Resource>;
  Outputs: unknown;
}

interface Settings {
  readonly Version: string;
  readonly StackName: string;
  readonly Region?: string;
  readonly FunctionArchitecture: string;
}

export interface Rendering {
  readonly settings: Settings;
  /** Plain CloudFormation, with no code in its functions or layer yet. */
  readonly templateFile: string;
  /** The directory of files that the functions read. */
  readonly bundle: string;
  readonly alarms: string[];
  /** The logical id of each pool's role of this kind, by the pool's name. */
  poolRoles(kind: "ExecutionRole" | "MicrovmRole"): [pool: string, id: string][];
}

const PLAIN_FORMS: Record<string, { type: string; code: string }> = {
  "AWS::Serverless::Function": { type: "AWS::Lambda::Function", code: "Code" },
  "AWS::Serverless::LayerVersion": { type: "AWS::Lambda::LayerVersion", code: "Content" },
};

/** Runs `muster synth`. That happens at every synthesis, so there is no rendering to go stale. */
export function render(config: string, source: Source): Rendering {
  const directory = FileSystem.mkdtemp("muster");
  const bundle = join(directory, "bundle");
  const printed = runMuster(source, ["synth", "--config", resolve(config), "--bundle", bundle]);
  const { Metadata, Resources, Outputs }: Template = JSON.parse(printed);

  const { version } = JSON.parse(readFileSync(join(__dirname, "../../package.json"), "utf8"));
  if (Metadata.Muster.Version !== version) {
    throw new Error(`muster is ${Metadata.Muster.Version} and muster-cdk is ${version}; install one version`);
  }

  for (const resource of Object.values(Resources)) {
    const plain = PLAIN_FORMS[resource.Type];
    if (!plain) continue;
    const { CodeUri, ContentUri, RetentionPolicy, ...properties } = resource.Properties;
    resource.Type = plain.type;
    resource.Properties = { ...properties, [plain.code]: { S3Bucket: "unset", S3Key: "unset" } };
    delete resource.Metadata;
  }
  const templateFile = join(directory, "template.json");
  writeFileSync(templateFile, JSON.stringify({ Metadata, Resources, Outputs }));
  const alarms = Object.keys(Resources).filter((id) => Resources[id]?.Type === "AWS::CloudWatch::Alarm");
  const poolRoles: Rendering["poolRoles"] = (kind) =>
    Object.entries(Resources).flatMap(([id, resource]) => {
      const section = resource.Metadata?.[kind];
      return section ? [[section.slice("pools.".length), id]] : [];
    });
  return { settings: Metadata.Muster, templateFile, bundle, alarms, poolRoles };
}
