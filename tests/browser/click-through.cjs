// Usage: node click-through.cjs URL BUTTON...
// Opens URL in headless Chromium, presses each button in turn, and prints the text of the last page.
// CHROMIUM names the browser, which is otherwise `chromium` on PATH.

const fs = require("node:fs");
const path = require("node:path");
const { chromium } = require("playwright-core");

function findChromium() {
  const onPath = process.env.PATH.split(path.delimiter).map((directory) => path.join(directory, "chromium"));
  const found = process.env.CHROMIUM ?? onPath.find((candidate) => fs.existsSync(candidate));
  if (!found) throw new Error("there is no chromium on PATH: install it, or set CHROMIUM");
  return found;
}

async function main([url, ...buttons]) {
  const browser = await chromium.launch({
    executablePath: findChromium(),
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--no-first-run",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
      // The browser may reach nothing but loopback.
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });
  try {
    const page = await browser.newPage();
    page.setDefaultTimeout(90_000);
    await page.goto(url);
    for (const name of buttons) {
      await Promise.all([page.waitForEvent("load"), page.getByRole("button", { name, exact: true }).click()]);
    }
    console.log(await page.locator("body").innerText());
  } finally {
    await browser.close();
  }
}

main(process.argv.slice(2)).catch((error) => {
  console.error(error);
  process.exitCode = 1;
});
