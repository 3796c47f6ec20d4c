// A certified OpenID Connect provider with one client, and a form that asks only for a name.
// Arguments: the port, a JSON file of {redirect_uris, accounts: {name: claims}}, and node_modules.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const [port, file, modules] = process.argv.slice(2);
const { default: Provider } = await import(pathToFileURL(`${modules}/oidc-provider/lib/index.js`));
const settings = () => JSON.parse(readFileSync(file, "utf8"));

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "corral", client_secret: process.env.OIDC_SECRET, redirect_uris: settings().redirect_uris }],
  claims: { email: ["email", "email_verified"], groups: ["groups"] },
  cookies: { keys: ["for tests"] },
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...settings().accounts[sub] }) }),
  async loadExistingGrant({ oidc }) {
    const grant = new provider.Grant({ accountId: oidc.session.accountId, clientId: "corral" });
    grant.addOIDCScope(oidc.params.scope);
    await grant.save();
    return grant;
  },
});

const FORM = `<form method="post"><input name="name" aria-label="Name"><button>Continue</button></form>`;
const handle = provider.callback();

createServer(async (request, response) => {
  if (!request.url.startsWith("/interaction/")) return handle(request, response);
  if (request.method === "GET") return response.setHeader("content-type", "text/html").end(FORM);
  const accountId = new URLSearchParams(await text(request)).get("name");
  await provider.interactionFinished(request, response, { login: { accountId } });
}).listen(port, "127.0.0.1", () => console.log("The provider listens"));
