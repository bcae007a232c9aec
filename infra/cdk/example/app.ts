import { App } from "aws-cdk-lib";
import { MusterStack } from "muster-cdk";

const app = new App();

new MusterStack(app, "Muster", {
  config: app.node.tryGetContext("config") ?? "example/muster.toml",
  source: app.node.tryGetContext("source") ?? "../..",
});
