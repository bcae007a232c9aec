// This is the least that a Node.js function must do to answer as Muster does. It verifies the signature and
// makes the same calls.

import { createHmac, timingSafeEqual } from "node:crypto";
import { Agent, request } from "node:http";
import { DynamoDBClient, UpdateItemCommand } from "@aws-sdk/client-dynamodb";
import { GetSecretValueCommand, SecretsManagerClient } from "@aws-sdk/client-secrets-manager";

const table = new DynamoDBClient();
let secret;

async function readSecret() {
  const command = new GetSecretValueCommand({ SecretId: process.env.MUSTER_SECRET });
  const { SecretString } = await new SecretsManagerClient().send(command);
  return JSON.parse(SecretString).forges.github.webhook_secrets[0];
}

async function handle({ headers, body }) {
  secret ??= await readSecret();
  const expected = Buffer.from(`sha256=${createHmac("sha256", secret).update(body).digest("hex")}`);
  const given = Buffer.from(headers["x-hub-signature-256"] ?? "");
  if (given.length !== expected.length || !timingSafeEqual(given, expected)) {
    return { statusCode: 401 };
  }
  const { workflow_job: job, repository } = JSON.parse(body);
  await table.send(
    new UpdateItemCommand({
      TableName: process.env.MUSTER_TABLE,
      Key: { pk: { S: "github" }, sk: { S: `job#${job.id}` } },
      UpdateExpression: "SET #state = :state, repo = :repo, labels = :labels",
      ConditionExpression: "attribute_not_exists(#state)",
      ExpressionAttributeNames: { "#state": "state" },
      ExpressionAttributeValues: {
        ":state": { S: job.status },
        ":repo": { S: repository.full_name },
        ":labels": { L: job.labels.map((S) => ({ S })) },
      },
    }),
  );
  return { statusCode: 202 };
}

// This small client replaces Lambda's own runtime client, which takes longer to load.
const agent = new Agent({ keepAlive: true });

function runtime(method, path, body) {
  const url = `http://${process.env.AWS_LAMBDA_RUNTIME_API}/2018-06-01/runtime/invocation/${path}`;
  return new Promise((resolve, reject) => {
    const collect = (reply) => {
      const chunks = [];
      reply.on("data", (chunk) => chunks.push(chunk));
      reply.on("end", () => resolve([reply.headers["lambda-runtime-aws-request-id"], Buffer.concat(chunks)]));
    };
    request(url, { method, agent }, collect).on("error", reject).end(body);
  });
}

async function serve() {
  for (;;) {
    const [id, event] = await runtime("GET", "next");
    await runtime("POST", `${id}/response`, JSON.stringify(await handle(JSON.parse(event))));
  }
}

serve();
