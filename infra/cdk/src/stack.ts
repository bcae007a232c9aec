import { Stack, type StackProps } from "aws-cdk-lib";
import type { Construct } from "constructs";
import { Muster, type MusterProps } from "./muster";
import { render } from "./rendering";

export interface MusterStackProps extends MusterProps, StackProps {}

/** A stack of Muster alone, with the name and region of the config, where `muster`'s commands look for it. */
export class MusterStack extends Stack {
  readonly muster: Muster;

  constructor(scope: Construct, id: string, props: MusterStackProps) {
    const { StackName, Region } = render(props.config, props.source).settings;
    super(scope, id, { stackName: StackName, ...props, env: { region: Region, ...props.env } });
    this.muster = new Muster(this, "Muster", props);
  }
}
