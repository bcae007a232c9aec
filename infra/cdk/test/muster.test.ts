import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { App, FileSystem, Stack } from "aws-cdk-lib";
import { Annotations, Match, Template } from "aws-cdk-lib/assertions";
import { Code } from "aws-cdk-lib/aws-lambda";
import { Bucket } from "aws-cdk-lib/aws-s3";
import { Topic } from "aws-cdk-lib/aws-sns";
import { Muster, type MusterProps, MusterStack } from "muster-cdk";

function prebuilt(stack: Stack, id = "Releases"): MusterProps {
  const releases = Bucket.fromBucketName(stack, id, "releases");
  const zip = (name: string) => Code.fromBucketV2(releases, `${name}.zip`, { objectVersion: "7" });
  return {
    config: "example/muster.toml",
    source: { webhook: zip("webhook"), reconciler: zip("reconciler") },
  };
}

const newStack = (name = "muster") => new Stack(new App(), name);

test("functions that are already built are deployed from where they are", () => {
  const stack = newStack();
  new Muster(stack, "Ci", prebuilt(stack));
  const { Resources } = Template.fromStack(stack).toJSON();
  assert.deepEqual(Resources.ReconcilerFunction.Properties.Code, {
    S3Bucket: "releases",
    S3Key: "reconciler.zip",
    S3ObjectVersion: "7",
  });
  Annotations.fromStack(stack).hasNoWarning("*", Match.stringLikeRegexp("stack.name"));
});

test("a grant to the task role reaches the role of the pools' tasks", () => {
  const stack = newStack();
  new Bucket(stack, "Cache").grantRead(new Muster(stack, "Ci", prebuilt(stack)).taskRole);
  Template.fromStack(stack).hasResourceProperties("AWS::IAM::Policy", { Roles: [{ Ref: "TaskRole" }] });
});

test("a grant reaches one pool's role, or the execution role of every pool", () => {
  const stack = newStack();
  const muster = new Muster(stack, "Ci", {
    ...prebuilt(stack),
    config: "../../tests/fixtures/stack/every-option.toml",
  });
  assert.deepEqual(Object.keys(muster.executionRoles).sort(), ["2_managed", "big-arm", "docker"]);
  new Bucket(stack, "Settings").grantRead(muster.executionRole);
  const role = muster.microvmRoles.vm;
  assert.ok(role);
  new Bucket(stack, "Cache").grantRead(role);
  assert.deepEqual(stack.resolve(role.roleArn), { "Fn::GetAtt": ["PoolVmMicrovmRole", "Arn"] });
  const template = Template.fromStack(stack);
  template.resourceCountIs("AWS::IAM::Policy", 4);
  for (const Ref of ["PoolDockerExecutionRole", "PoolVmMicrovmRole"]) {
    template.hasResourceProperties("AWS::IAM::Policy", { Roles: [{ Ref }] });
  }
});

test("every alarm tells the app's topic", () => {
  const stack = newStack();
  const muster = new Muster(stack, "Ci", { ...prebuilt(stack), alarmTopic: new Topic(stack, "OnCall") });
  const AlarmActions = [{ Ref: Match.stringLikeRegexp("^OnCall") }];
  Template.fromStack(stack).resourcePropertiesCountIs("AWS::CloudWatch::Alarm", { AlarmActions }, 8);
  assert.equal(muster.alarms.length, 8);
});

test("another stack can use the webhook's address", () => {
  const stack = newStack();
  const other = new Stack(stack.node.root, "Other");
  new Topic(other, "Notes", { displayName: new Muster(stack, "Ci", prebuilt(stack)).webhookUrl });
  Template.fromStack(stack).hasOutput("*", { Value: { "Fn::GetAtt": ["Api", "ApiEndpoint"] } });
  Template.fromStack(other).hasResourceProperties("AWS::SNS::Topic", {
    DisplayName: { "Fn::Join": ["", [{ "Fn::ImportValue": Match.anyValue() }, "/webhook"]] },
  });
});

test("a stack that the commands would not find is pointed out", () => {
  const stack = newStack("Platform");
  new Muster(stack, "Ci", prebuilt(stack));
  Annotations.fromStack(stack).hasWarning("*", Match.stringLikeRegexp('set stack.name to "Platform"'));
});

test("a second Muster in one stack is refused", () => {
  const stack = newStack();
  new Muster(stack, "One", prebuilt(stack));
  assert.throws(() => new Muster(stack, "Two", prebuilt(stack, "More")), /already holds a Muster/);
});

test("a fault in the config is reported in muster's words", () => {
  const config = join(FileSystem.mkdtemp("config"), "muster.toml");
  writeFileSync(config, "[stack]\nnmae = 'ci'\n");
  const stack = newStack();
  assert.throws(() => new Muster(stack, "Ci", { ...prebuilt(stack), config }), /nmae/);
});

test("MusterStack takes its name and region from the config", () => {
  const app = new App({ context: { "aws:cdk:bundling-stacks": [] } });
  const config = "../../tests/fixtures/stack/every-option.toml";
  const stack = new MusterStack(app, "Muster", { config, source: "../.." });
  assert.deepEqual([stack.stackName, stack.region], ["ci-runners", "eu-west-1"]);
});
