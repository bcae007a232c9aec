import { type StdioOptions, spawnSync } from "node:child_process";
import { copyFileSync, existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { AssetHashType, DockerImage } from "aws-cdk-lib";
import { Code } from "aws-cdk-lib/aws-lambda";

/** Each a directory or archive with the executable `bootstrap`, built for `stack.architecture`. */
export interface FunctionCode {
  readonly webhook: Code;
  readonly reconciler: Code;
}

/** The path of a checkout of Muster, which cargo-lambda compiles, or the functions already built. */
export type Source = string | FunctionCode;

/** The `muster` program: the one named by `MUSTER`, else the checkout's, else the one on `PATH`. */
export function runMuster(source: Source, args: string[]): string {
  if (process.env.MUSTER || typeof source !== "string") {
    return run(process.env.MUSTER || "muster", args, undefined, "pipe");
  }
  return run(
    "cargo",
    ["run", "--quiet", "--locked", "-p", "muster", "--", ...args],
    checkout(source),
    "pipe",
  );
}

export function functionCode(source: Source, architecture: string): FunctionCode {
  if (typeof source !== "string") return source;
  const root = checkout(source);
  const built = (name: keyof FunctionCode) =>
    Code.fromAsset(join(root, "functions", name), {
      assetHashType: AssetHashType.OUTPUT,
      bundling: {
        // Never pulled: CDK asks for an image even when bundling is local.
        image: DockerImage.fromRegistry("scratch"),
        local: {
          tryBundle(output) {
            compile(root, architecture);
            copyFileSync(
              join(root, "target/lambda", `muster-${name}`, "bootstrap"),
              join(output, "bootstrap"),
            );
            return true;
          },
        },
      },
    });
  return { webhook: built("webhook"), reconciler: built("reconciler") };
}

/** Always both: built alone, each would enable other features and compile the dependencies again. */
function compile(root: string, architecture: string): void {
  const target = architecture === "arm64" ? "--arm64" : "--x86-64";
  const packages = ["-p", "muster-webhook", "-p", "muster-reconciler"];
  const args = [
    "lambda",
    "build",
    "--release",
    "--locked",
    target,
    ...packages,
    "--lambda-dir",
    "target/lambda",
  ];
  run("cargo", args, root, ["ignore", process.stderr, "inherit"]);
}

function checkout(path: string): string {
  if (!existsSync(join(path, "functions/webhook"))) {
    throw new Error(`source: ${resolve(path)} is not a checkout of Muster: it has no functions/webhook`);
  }
  return resolve(path);
}

function run(program: string, args: string[], cwd: string | undefined, stdio: StdioOptions): string {
  const result = spawnSync(program, args, { cwd, stdio, encoding: "utf8", maxBuffer: Infinity });
  if (result.error) throw new Error(`could not run ${program}: ${result.error.message}; is it installed?`);
  if (result.status !== 0) throw new Error(`${program} ${args.join(" ")} failed\n${result.stderr ?? ""}`);
  return result.stdout;
}
