// Runs one launch of a MicroVM: fetches its credential, runs the start script, and reports how that ended.
// The body of AWS's `run` call comes on standard input. docs/formats.md describes the report.
//
// Muster takes a VM whose report is empty to have no job, so the runner starts only after the report names this VM.

import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { writeFile } from "node:fs/promises";
import { json } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { retried, S3 } from "./s3.mjs";

// A step that stops its own server with `pkill node` must not end this process.
process.title = "muster-task";

// These are exit codes of the start script.
const [CANNOT_START, SIGNALLED, DIED] = [81, 85, 86];
const SECONDS_TO_START = 60;
const SECONDS_TO_REPORT = 120;

/** @typedef {{ vm?: string, exit_code?: number }} Report */

const termination = new AbortController();
process.on("SIGTERM", () => termination.abort());

const launch = /** @type {{ microvmId: string, runHookPayload: string }} */ (await json(process.stdin));
/** @type {{ region: string, credential: string, report: string }} */
const payload = JSON.parse(launch.runHookPayload);
const s3 = new S3(payload.region, process.env.MUSTER_METADATA_URL ?? "");

/**
 * Adds fields to the report, if it is empty or names this VM. Returns whether it did.
 * @param {Report} fields
 */
async function report(fields) {
  const { body, etag } = await s3.get(payload.report);
  const written = parseReport(body);
  const isOurs = body === "" || written.vm === launch.microvmId;
  if (isOurs) await s3.replace(payload.report, etag, JSON.stringify({ ...written, ...fields }));
  return isOurs;
}

/**
 * A job can overwrite its report with anything.
 * @param {string} body
 * @returns {Report}
 */
function parseReport(body) {
  try {
    return { ...JSON.parse(body) };
  } catch {
    return {};
  }
}

/** @param {Record<string, string>} variables */
async function runStartScript(variables) {
  if (termination.signal.aborted) return SIGNALLED;
  const script = spawn("sh", [fileURLToPath(new URL("start.sh", import.meta.url))], {
    env: { ...process.env, ...variables },
    stdio: ["ignore", "inherit", "inherit"],
  });
  termination.signal.addEventListener("abort", () => script.kill("SIGTERM"));
  const [code] = await once(script, "exit");
  return Number(code ?? DIED);
}

/** A VPC's connector carries only IPv4, and clients that try IPv6 first would wait on each connection. */
function rejectIpv6() {
  const rule = "-I OUTPUT -d 2000::/3 -p tcp --syn -j REJECT --reject-with tcp-reset";
  spawnSync("ip6tables", rule.split(" "), { stdio: "inherit" });
}

async function runTask() {
  if (process.env.MUSTER_IPV4_ONLY) rejectIpv6();
  const credential = await retried(SECONDS_TO_START, () => s3.get(payload.credential));
  if (!(await retried(SECONDS_TO_START, () => report({ vm: launch.microvmId })))) {
    throw new Error("another VM has this launch");
  }
  return runStartScript(JSON.parse(credential.body));
}

const exitCode = await runTask().catch((error) => {
  console.log(`muster: could not start: ${error.message}`);
  return CANNOT_START;
});
const isReported = await retried(SECONDS_TO_REPORT, () => report({ exit_code: exitCode })).catch((error) => {
  console.log(`muster: could not report exit code ${exitCode}: ${error.message}`);
  return false;
});
// Muster would learn of this end late, so the VM ends itself. The kernel takes `o` there to mean power off.
if (!isReported) await writeFile(process.env.MUSTER_SYSRQ_TRIGGER ?? "", "o");
