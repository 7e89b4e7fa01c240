// Answers store_automerge.py: a line of JSON for each call, with the time that it took here.
const path = require("node:path");
const readline = require("node:readline");
const A = require("node:module").createRequire(path.join(process.argv[2], "x"))("@automerge/automerge");

let doc;
const item = (stored) => JSON.parse(stored.toString());

const calls = {
  warmUp() {
    for (let n = 0; n < 100; n++) {
      if (n % 20 === 0) calls.load(n ? calls.save() : []);
      calls.edit({ n }, { turn: n });
    }
  },
  load(data) {
    if (doc) A.free(doc);
    doc = data.length ? A.load(data) : A.init();
  },
  edit(appended, variables) {
    doc = A.change(doc, (draft) => {
      if (!draft.log) draft.log = [];
      draft.log.push(new A.ImmutableString(JSON.stringify(appended)));
      for (const [key, value] of Object.entries(variables)) {
        draft[key] = typeof value === "string" ? new A.ImmutableString(value) : value;
      }
    });
    return A.getLastLocalChange(doc);
  },
  read(heads, whole) {
    const { log, ...variables } = heads ? A.view(doc, heads) : doc;
    for (const [key, value] of Object.entries(variables)) {
      if (typeof value === "object") variables[key] = value.toString();
    }
    return { log: (whole ? log : log.slice(-1)).map(item), ...variables };
  },
  apply(update) {
    if (A.getHeads(doc).length) doc = A.loadIncremental(doc, update);
    else calls.load(update);
  },
  heads: () => A.getHeads(doc),
  save: () => A.save(doc),
  since: (heads) => A.saveSince(doc, heads),
};

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const [method, ...given] = JSON.parse(line);
  const parameters = given.map((one) => (one?.$bytes === undefined ? one : Buffer.from(one.$bytes, "base64")));
  const [start, startCpu] = [performance.now(), process.cpuUsage()];
  const result = calls[method](...parameters) ?? null;
  const [seconds, cpu] = [(performance.now() - start) / 1e3, process.cpuUsage(startCpu)];
  const isBytes = result instanceof Uint8Array;
  const answer = [isBytes ? Buffer.from(result).toString("base64") : result, isBytes, seconds, (cpu.user + cpu.system) / 1e6];
  process.stdout.write(JSON.stringify(answer) + "\n");
});
