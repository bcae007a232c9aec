// Checks samples against GitHub's published schemas, and prints a JSON array of what is wrong.
//
//   NODE_PATH=.tools/node_modules node tests/openapi/validate.cjs SAMPLES.json
//
// A sample is a reply, {operation: "GET /repos/{owner}/{repo}", status, body}, or a delivery,
// {webhook: "workflow-job-queued", body}.

const fs = require("node:fs");
const Ajv = require("ajv");
const addFormats = require("ajv-formats");

const rest = require("@octokit/openapi/generated/api.github.com.json");
const hooks = require("@octokit/openapi-webhooks/generated/api.github.com.json");

// The schema requires an installation's account to be both a user and an enterprise. The package's own
// examples are only one of them, so either is accepted here.
const installation = rest.components.schemas.installation.properties;
installation.account = { anyOf: installation.account.allOf };

// Any call can be refused or redirected, but most operations do not list those statuses.
const BASIC_ERROR = { $ref: "#/components/schemas/basic-error" };
const UNIVERSAL_ERRORS = [301, 401, 403, 404, 500];

// OpenAPI 3.0's `nullable` widens a whole schema; Ajv's widens only its `type`.
function toJsonSchema(node) {
  if (Array.isArray(node)) return node.map(toJsonSchema);
  if (node === null || typeof node !== "object") return node;
  const fields = Object.entries(node).filter(([key]) => key !== "nullable");
  const schema = Object.fromEntries(fields.map(([key, value]) => [key, toJsonSchema(value)]));
  return node.nullable === true ? { anyOf: [{ type: "null" }, schema] } : schema;
}

function checker(document) {
  const ajv = addFormats(new Ajv({ strict: false, validateSchema: false, logger: false, inlineRefs: false }));
  ajv.addSchema({ components: { schemas: toJsonSchema(document.components.schemas) } }, "github");
  return (schema, body) => {
    const anchored = JSON.parse(JSON.stringify(toJsonSchema(schema)).replaceAll('"#/', '"github#/'));
    return ajv.validate(anchored, body) ? null : ajv.errorsText();
  };
}

const checkRest = checker(rest);
const checkHook = checker(hooks);

function replyProblem({ operation, status, body }) {
  const [method, path] = operation.split(" ");
  const responses = rest.paths[path]?.[method.toLowerCase()]?.responses;
  if (!responses) return "no such operation";
  let response = responses[status];
  if (!response)
    return UNIVERSAL_ERRORS.includes(status) ? checkRest(BASIC_ERROR, body) : "undocumented status";
  if (response.$ref) response = rest.components.responses[response.$ref.split("/").pop()];
  const schema = response.content?.["application/json"].schema;
  if (schema) return checkRest(schema, body);
  return body === null ? null : "unexpected body";
}

function deliveryProblem({ webhook, body }) {
  return checkHook(hooks.webhooks[webhook].post.requestBody.content["application/json"].schema, body);
}

const problems = JSON.parse(fs.readFileSync(process.argv[2], "utf8")).flatMap((sample) => {
  const problem = sample.webhook ? deliveryProblem(sample) : replyProblem(sample);
  return problem ? [`${sample.webhook ?? `${sample.operation} ${sample.status}`}: ${problem}`] : [];
});
console.log(JSON.stringify(problems));
