// Train on the example's page as a user would: node drive.cjs CHROMIUM URL FOLDER
// The downloaded state and a screenshot go to FOLDER, and what the page shows is printed as JSON.
const { chromium } = require("playwright-core");

const [executablePath, url, folder] = process.argv.slice(2);
const args = [
  "--disable-gpu",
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
    page.setDefaultTimeout(120_000);
    const [errors, requests] = [[], []];
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("request", (request) => requests.push(request.url()));
    await page.goto(url);
    await page.getByRole("button", { name: "Train" }).click();
    const [download] = await Promise.all([page.waitForEvent("download"), page.click("a")]);
    await download.saveAs(`${folder}/${download.suggestedFilename()}`);
    await page.screenshot({ path: `${folder}/page.png` });
    const heights = await page.$eval("#epochs", (line) => [...line.points].map(({ y }) => y));
    console.log(JSON.stringify({ errors, requests, heights, status: await page.innerText("output") }));
  } finally {
    await browser.close();
  }
})();
