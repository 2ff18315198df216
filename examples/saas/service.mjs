// The same through `sluicegate serve`: node service.mjs CUSTOMER PLAN FILE [YYYY-MM]
import { createHmac, timingSafeEqual } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { basename } from "node:path";
import { buffer } from "node:stream/consumers";
const { SLUICEGATE_TOKEN, HOOK_SECRET, GATE = "http://127.0.0.1:8240", PORT = 8000 } = process.env;
const lastMonth = new Date(new Date().setUTCDate(0)).toISOString().slice(0, 7);
const [tenant, plan, path, month = lastMonth] = process.argv.slice(2);
const esc = encodeURIComponent, id = basename(path), video = `${id}.summary.video`;
const isOurs = (task, of = tenant) => of === tenant && `${video}.`.startsWith(`${own(task)}.`);
const own = (task) => task.split("/")[1]; // An operator knows a tenant's task as TENANT/ID.

async function api(route, body, token = SLUICEGATE_TOKEN) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  if (body && !Buffer.isBuffer(body)) body = JSON.stringify(body);
  const reply = await fetch(`${GATE}/v1${route}`, { method: body ? "POST" : "GET", headers, body });
  if (!reply.ok && ![404, 409].includes(reply.status)) throw new Error(await reply.text());
  return reply.ok && (/\/files\/\d+$/.test(route) ? buffer(reply.body) : reply.json());
}
function verify({ "webhook-id": id, "webhook-timestamp": at, "webhook-signature": all }, body) {
  const hmac = createHmac("sha256", Buffer.from(HOOK_SECRET.replace(/^whsec_/, ""), "base64"));
  const wanted = Buffer.from(`v1,${hmac.update(`${id}.${at}.`).update(body).digest("base64")}`);
  const given = (all ?? "").split(" ").map((each) => Buffer.from(each));
  const fits = (each) => each.length === wanted.length && timingSafeEqual(each, wanted);
  return Math.abs(Date.now() / 1000 - at) < 300 && given.some(fits);
}
async function taskEnded(request) { // An event may come twice, and the id makes that harmless.
  const body = await buffer(request);
  if (!verify(request.headers, body)) return 401;
  const task = JSON.parse(body).data, handler = { ocr: "summary", summary: "video" }[task.handler];
  if (task.status === "SUCCEEDED" && handler) {
    const text = task.handler === "ocr" && (await api(`/tasks/${esc(task.id)}/files/0`));
    const params = text ? { text: text.toString("utf8", 0, 6000) } : { script: task.result.text };
    await api("/tasks", { handler, params, id: `${task.id}.${handler}`, tenant: task.tenant });
  } else if (isOurs(task.id, task.tenant)) server.close(() => finish(task.error?.code));
  return 204;
}
async function finish(error) {
  const content = await api(`/tasks/${esc(video)}/files/0`, null, token);
  if (content) await writeFile(`${id}.mp4`, content);
  const until = `${new Date(Date.parse(month) + 31 * 864e5).toISOString().slice(0, 7)}-01`;
  const rows = await api(`/usage?by=handler&since=${month}-01&until=${until}`, null, token);
  const credits = Object.fromEntries(rows.map((row) => [row.group.handler, +row.usage.credits]));
  console.log(JSON.stringify({ video: content && `${id}.mp4`, error, month, credits }));
}
const server = createServer(async (request, reply) => { // After a 500, the event comes again.
  const status = await taskEnded(request).catch((error) => (console.error(error), 500));
  reply.writeHead(status, { connection: "close" }).end();
}).listen(PORT, "127.0.0.1");

const plans = JSON.parse(await readFile(new URL("plans.json", import.meta.url)));
await api("/tenants", { tenants: { [tenant]: plans[plan] } });
const { token } = await api("/tokens", { tenant, expires_in: "1h" }); // for the customer's own app
const { ids } = await api("/bulk/retry", { filter: { tenant, error: "over_budget" } });
if (!(await api(`/tasks/${esc(id)}/files`, null, token))) { // Files outlast a task's record.
  const file = await api(`/files?name=${esc(id)}`, await readFile(path), token);
  await api("/tasks", { handler: "ocr", params: { file }, id }, token);
} else if (!ids.some((task) => isOurs(task))) server.close(() => finish());
