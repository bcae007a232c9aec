// Takes the calls that AWS makes to a MicroVM: `ready` and `validate` while its image is built, then `run` and
// `terminate`.
//
// Every VM of an image starts with a copy of this process's memory. So it keeps no secret and makes no TLS
// connection, and leaves both to task.mjs, which starts after the launch.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

// A step that stops its own server with `pkill node` must not end this process.
process.title = "muster-hooks";

const HOOKS = "/aws/lambda-microvms/runtime/v1/";
const [DONE, BAD_REQUEST, NOT_FOUND, CONFLICT, FAILED, LATER] = [200, 400, 404, 409, 500, 503];

/** @type {{ process: import("node:child_process").ChildProcess, ended: Promise<unknown> } | undefined} */
let task;
/** @type {Map<string, number>} The status with which each of the build's hooks is answered. */
const buildHooks = new Map();

/** @param {string} name */
const beside = (name) => fileURLToPath(new URL(name, import.meta.url));

/**
 * Runs a script at the hook's first call. AWS calls again for as long as it is told to.
 * @param {string} script
 */
function buildHook(script) {
  if (task) return CONFLICT;
  if (!buildHooks.has(script)) {
    buildHooks.set(script, LATER);
    spawn("sh", [beside(script)], { stdio: ["ignore", "inherit", "inherit"] }).on("close", (code) =>
      buildHooks.set(script, code === 0 ? DONE : FAILED),
    );
  }
  return buildHooks.get(script) ?? LATER;
}

/** @param {import("node:http").IncomingMessage} request */
async function run(request) {
  const launch = /** @type {{ runHookPayload?: string }} */ (await json(request));
  // A repeated call starts nothing, whether it is AWS's retry or a job's. Nor does the launch of a build's own VM.
  if (task || !launch.runHookPayload) return DONE;
  const child = spawn(process.execPath, [beside("task.mjs")], { stdio: ["pipe", "inherit", "inherit"] });
  task = { process: child, ended: once(child, "exit") };
  child.stdin.end(JSON.stringify(launch));
  return DONE;
}

/** AWS ends the VM as soon as this answers, so it waits for the runner to tell the forge. */
async function terminate() {
  task?.process.kill("SIGTERM");
  await task?.ended;
  return DONE;
}

/** @param {import("node:http").IncomingMessage} request */
async function answer(request) {
  switch (request.method === "POST" && request.url) {
    case `${HOOKS}ready`:
      return buildHook("ready.sh");
    case `${HOOKS}validate`:
      return buildHook("validate.sh");
    case `${HOOKS}run`:
      return run(request);
    case `${HOOKS}terminate`:
      return terminate();
    default:
      return NOT_FOUND;
  }
}

const { MUSTER_HOOK_ADDRESS: host, MUSTER_HOOK_PORT: port } = process.env;
if (!host || !port) throw new Error("MUSTER_HOOK_ADDRESS and MUSTER_HOOK_PORT must be set");
createServer(async (request, response) => {
  response.writeHead(await answer(request).catch(() => BAD_REQUEST)).end();
}).listen(Number(port), host);
