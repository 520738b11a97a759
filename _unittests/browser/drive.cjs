// Train on the example's page as a user would: node drive.cjs CHROMIUM URL FOLDER ENGINE
// The downloaded state and a screenshot go to FOLDER, and what the page shows is printed as JSON.
const { chromium } = require("playwright-core");

const [executablePath, url, folder, engine] = process.argv.slice(2);
// Chromium brings SwiftShader, a software adapter, which these switches give to WebGPU.
const software = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];
const args = [
  ...(engine === "WebGPU" ? software : ["--disable-gpu"]),
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];

(async () => {
  const browser = await chromium.launch({ executablePath, args });
  try {
    const page = await browser.newPage({ viewport: { width: 860, height: 680 } });
    page.setDefaultTimeout(300_000);
    const [errors, requests] = [[], []];
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("request", (request) => requests.push(request.url()));
    await page.addInitScript(() => {
      // Counts the kernels that WebGPU is given, and the bytes that are read back from it.
      const gpu = (globalThis.gpu = { kernels: 0, bytesRead: 0 });
      const watch = (type, name, count) => {
        const method = type?.prototype[name];
        if (!method) return;
        type.prototype[name] = function (...args) {
          count(this, args);
          return method.apply(this, args);
        };
      };
      watch(globalThis.GPUComputePassEncoder, "dispatchWorkgroups", () => gpu.kernels++);
      watch(globalThis.GPUBuffer, "mapAsync", (buffer) => (gpu.bytesRead += buffer.size));
    });
    await page.goto(url);
    await page.getByRole("button", { name: "Train" }).click();
    const [download] = await Promise.all([page.waitForEvent("download"), page.click("a")]);
    await download.saveAs(`${folder}/${download.suggestedFilename()}`);
    await page.screenshot({ path: `${folder}/page.png` });
    const heights = await page.$eval("#epochs", (line) => [...line.points].map(({ y }) => y));
    const shown = { status: await page.innerText("output"), engine: await page.innerText("#engine") };
    console.log(JSON.stringify({ errors, requests, heights, ...shown, ...(await page.evaluate("gpu")) }));
  } finally {
    await browser.close();
  }
})();
