// Finishes `dist` after `tsc`, so that the package works in a bundle and under `require`.

import { copyFileSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { buildSync } from "esbuild";

const COMMONJS = { bundle: true, platform: "node", target: "node20", format: "cjs" };

// A bundler does not carry along a file that only a thread loads, so the thread's code is a string.
const [thread] = buildSync({
  ...COMMONJS,
  entryPoints: ["src/thread/main.ts"],
  minifyWhitespace: true,
  lineLimit: 200,
  write: false,
}).outputFiles;
const licence = readFileSync("node_modules/amqplib/LICENSE-MIT", "utf8");
const code = `/* This script includes amqplib.\n\n${licence}*/\n${thread.text}`;
writeFileSync("dist/thread-code.js", `export const THREAD_CODE = ${JSON.stringify(code)};\n`);
rmSync("dist/thread", { recursive: true });

// Node and bundlers load the ES module even for `require`, so that a program has one `Outcome`
// class. This copy is for loaders that cannot, such as Jest's.
buildSync({ ...COMMONJS, entryPoints: ["dist/index.js"], outfile: "dist/commonjs/index.js" });
writeFileSync("dist/commonjs/package.json", '{ "type": "commonjs" }\n');
for (const name of readdirSync("dist").filter((name) => name.endsWith(".d.ts"))) {
  copyFileSync(`dist/${name}`, `dist/commonjs/${name}`);
}
