// Reads and replaces objects in S3 as the VM's role. An image need have no AWS SDK, so this signs its own requests.

import { createHash, createHmac } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const TIMEOUT_MS = 10_000;

/** S3 has refused a request, and would refuse it again. */
class Refusal extends Error {}

export class S3 {
  #region;
  #metadataUrl;

  /**
   * @param {string} region
   * @param {string} metadataUrl The address of the instance metadata service, which has the role's keys.
   */
  constructor(region, metadataUrl) {
    this.#region = region;
    this.#metadataUrl = metadataUrl;
  }

  /** @param {string} url */
  async get(url) {
    const response = await this.#send("GET", new URL(url), {});
    return { body: await response.text(), etag: response.headers.get("etag") ?? "" };
  }

  /**
   * Replaces the object if it still has this ETag.
   * @param {string} url
   * @param {string} etag
   * @param {string} body
   */
  async replace(url, etag, body) {
    await this.#send("PUT", new URL(url), { "if-match": etag }, body);
  }

  /**
   * @param {string} method
   * @param {URL} url Its path is a secret, so no error has it.
   * @param {Record<string, string>} headers
   * @param {string} [body]
   */
  async #send(method, url, headers, body) {
    const request = { method, url, headers, body: body ?? "" };
    const signed = sign(request, await this.#keys(), this.#region, new Date());
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch(url, { method, headers: signed, body, signal });
    if (response.ok) return response;
    const code = /<Code>(\w+)<\/Code>/.exec(await response.text())?.[1] ?? "";
    // S3 answers 403 for an object that is gone, because the role may not list the bucket.
    const isFinal = ["AccessDenied", "NoSuchKey", "NoSuchBucket"].includes(code);
    throw new (isFinal ? Refusal : Error)(`S3 answered ${response.status} ${code} to a ${method}`);
  }

  /**
   * The keys are read for each request, because a job can outlast them.
   * @returns {Promise<Keys>}
   */
  async #keys() {
    const lifetime = { "x-aws-ec2-metadata-token-ttl-seconds": "60" };
    const token = { "x-aws-ec2-metadata-token": await this.#metadata("PUT", "api/token", lifetime) };
    const roles = "meta-data/iam/security-credentials/";
    const [role] = (await this.#metadata("GET", roles, token)).split("\n");
    return JSON.parse(await this.#metadata("GET", roles + role, token));
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {Record<string, string>} headers
   */
  async #metadata(method, path, headers) {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const response = await fetch(`${this.#metadataUrl}/latest/${path}`, { method, headers, signal });
    if (!response.ok) throw new Error(`the metadata service answered ${response.status} for ${path}`);
    return response.text();
  }
}

/**
 * Repeats `attempt` until it succeeds, S3 refuses it for good, or the time is up.
 * @template T
 * @param {number} seconds
 * @param {() => Promise<T>} attempt
 */
export async function retried(seconds, attempt) {
  const deadline = performance.now() + seconds * 1000;
  for (let pause = 100; ; pause = Math.min(pause * 2, 10_000)) {
    try {
      return await attempt();
    } catch (error) {
      if (error instanceof Refusal || performance.now() > deadline) throw error;
    }
    await sleep(pause);
  }
}

/** @typedef {{ AccessKeyId: string, SecretAccessKey: string, Token: string }} Keys */

/**
 * Returns the request's headers with its Signature Version 4. The URL must have no query.
 * @param {{ method: string, url: URL, headers: Record<string, string>, body: string }} request
 * @param {Keys} keys
 * @param {string} region
 * @param {Date} now
 */
export function sign(request, keys, region, now) {
  const time = now.toISOString().replace(/[-:]|\.\d+/g, "");
  const scope = [time.slice(0, 8), region, "s3", "aws4_request"];
  const bodyHash = sha256(request.body);
  const headers = {
    ...request.headers,
    "x-amz-content-sha256": bodyHash,
    "x-amz-date": time,
    "x-amz-security-token": keys.Token,
  };
  const signed = Object.entries({ ...headers, host: request.url.host }).sort(([a], [b]) => (a < b ? -1 : 1));
  const names = signed.map(([name]) => name).join(";");
  const lines = signed.map(([name, value]) => `${name}:${value}\n`).join("");
  const canonical = [request.method, request.url.pathname, "", lines, names, bodyHash].join("\n");
  const text = ["AWS4-HMAC-SHA256", time, scope.join("/"), sha256(canonical)].join("\n");
  const signature = [...scope, text].reduce(hmac, Buffer.from(`AWS4${keys.SecretAccessKey}`)).toString("hex");
  const credential = [keys.AccessKeyId, ...scope].join("/");
  const authorization = `AWS4-HMAC-SHA256 Credential=${credential}, SignedHeaders=${names}, Signature=${signature}`;
  return { ...headers, authorization };
}

/** @param {string} text */
function sha256(text) {
  return createHash("sha256").update(text).digest("hex");
}

/**
 * @param {Buffer} key
 * @param {string} text
 * @returns {Buffer}
 */
function hmac(key, text) {
  return createHmac("sha256", key).update(text).digest();
}
