// Node's fetch ignores the proxy variables. This file, named in NODE_OPTIONS, sends it through the proxy.
// It loads nothing until the first fetch, so that other programs start as fast as they do outside.
"use strict";

// Deno and Bun load it too. They honour the variables themselves, and Deno would refuse to show them here.
const variables = process.versions.deno || process.versions.bun ? {} : process.env;
const proxy = variables.https_proxy;
const direct = (variables.no_proxy || "").split(",");
const original = globalThis.fetch;

// undici's connector: calls back with a socket to the origin.
function connect({ hostname, port, protocol, servername }, callback) {
  const net = require("net");
  const secure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  port = Number(port) || (secure ? 443 : 80);

  let settled = false;
  const settle = (error, socket) => {
    if (!settled) callback(error, socket);
    settled = true;
  };
  const ready = (socket) => {
    socket.setNoDelay(true).on("error", settle);
    if (!secure) return settle(null, socket);
    servername = servername || (net.isIP(host) ? undefined : host);
    const tls = require("tls").connect({ socket, host, servername, ALPNProtocols: ["http/1.1"] });
    tls.on("error", settle).once("secureConnect", () => settle(null, tls));
  };

  if (direct.includes(host) || host.endsWith(".localhost")) {
    const socket = net.connect({ host, port }, () => ready(socket)).on("error", settle);
    return;
  }
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  const request = require("http").request(proxy, { method: "CONNECT", path, agent: false });
  request.on("error", settle).end();
  request.on("connect", ({ statusCode, statusMessage }, socket) => {
    if (statusCode === 200) return ready(socket);
    socket.destroy();
    settle(new Error(`${path}: ${statusCode} ${statusMessage}`));
  });
}

// A dispatcher that the program set up itself is left alone.
function isDefault(dispatcher) {
  const key = Object.getOwnPropertySymbols(dispatcher).find((key) => key.description === "options");
  const options = dispatcher[key] || {};
  return dispatcher.constructor.name === "Agent" && !options.connect;
}

function install() {
  void globalThis.Response; // loads Node's own undici, which keeps its dispatcher under one of these names
  for (const version of [1, 2]) {
    const key = Symbol.for(`undici.globalDispatcher.${version}`);
    const current = globalThis[key];
    if (current && isDefault(current)) globalThis[key] = new current.constructor({ connect });
  }
}

if (proxy && original) {
  globalThis.fetch = function fetch(input, init = undefined) {
    install();
    return original(input, init);
  };
}
