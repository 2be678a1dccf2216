// The application of the `stack` row: each request counts itself in Redis and reads a row from
// PostgreSQL. It speaks just enough of their protocols to need no package.
'use strict';

const cluster = require('cluster');
const http = require('http');
const net = require('net');

const WORKERS = 2;
const DATABASE_CONNECTIONS = 4;
const ACCOUNTS = 100000;
const PROTOCOL_3 = 0x30000;

const [host, port, redisPort, databasePort] = process.argv.slice(2);

// Returns a function that sends one request and promises its reply. sizeOf gives the length of the
// first reply in a buffer, or 0 if that is incomplete.
function connect(serverPort, sizeOf) {
  const socket = net.connect({host, port: serverPort, noDelay: true});
  const waiting = [];
  let unread = Buffer.alloc(0);

  socket.on('data', (bytes) => {
    unread = Buffer.concat([unread, bytes]);
    for (let size; (size = sizeOf(unread)) > 0; unread = unread.subarray(size))
      waiting.shift()(unread.subarray(0, size));
  });
  return (request) => new Promise((resolve) => {
           waiting.push(resolve);
           socket.write(request);
         });
}

function lineSize(bytes) {
  return bytes.indexOf('\n') + 1;
}

// A reply of PostgreSQL's ends with a message of type Z.
function resultSize(bytes) {
  for (let at = 0; at + 5 <= bytes.length;) {
    const type = String.fromCharCode(bytes[at]);

    at += 1 + bytes.readUInt32BE(at + 1);
    if (type === 'E') throw new Error(bytes.toString());
    if (type === 'Z' && at <= bytes.length) return at;
  }
  return 0;
}

function word(number) {
  const bytes = Buffer.alloc(4);

  bytes.writeUInt32BE(number);
  return bytes;
}

function message(type, ...parts) {
  const body = Buffer.concat(parts.map((part) => Buffer.from(part)));

  return Buffer.concat([Buffer.from(type), word(4 + body.length), body]);
}

// Returns a function that runs a query on the first connection that is free.
async function openPool() {
  const free = [];
  const queue = [];

  for (let i = 0; i < DATABASE_CONNECTIONS; i++) {
    free.push(connect(databasePort, resultSize));
    await free[i](message('', word(PROTOCOL_3), 'user\0postgres\0\0'));
  }
  return async (text) => {
    const ask = free.pop() ?? await new Promise((resolve) => queue.push(resolve));
    const result = await ask(message('Q', text, '\0'));

    if (queue.length)
      queue.shift()(ask);
    else
      free.push(ask);
    return result;
  };
}

async function serve() {
  const redis = connect(redisPort, lineSize);
  const query = await openPool();

  http.createServer(async (request, response) => {
        const visit = parseInt((await redis('INCR visits\r\n')).subarray(1), 10);
        const row =
            await query(`SELECT * FROM pgbench_accounts WHERE aid = ${1 + visit % ACCOUNTS}`);

        response.setHeader('Content-Type', 'application/json');
        response.end(JSON.stringify({visit, row: row.toString('base64')}));
      })
      .listen(port, host);
}

if (cluster.isPrimary) {
  for (let i = 0; i < WORKERS; i++) cluster.fork();
} else {
  serve();
}
