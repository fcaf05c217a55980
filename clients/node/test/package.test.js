// The packed package, under the tools that users build and test with.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { cpSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { broker, serving } from "./support.js";

const inPackage = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));
const tool = (name) => inPackage(`test/tools/node_modules/.bin/${name}`);

test("the packed package", { concurrency: 2 }, async (t) => {
  const { name } = await serving(t);
  const folder = mkdtempSync(join(tmpdir(), "warrener-"));
  t.after(() => rmSync(folder, { recursive: true }));
  // The bundles are beside the project, where no `node_modules` can be found.
  const [project, bundles] = [join(folder, "project"), join(folder, "bundles")];
  const env = { ...process.env, WARRENER_AMQP_URL: broker.url, WARRENER_NAMESPACE: name };
  const run = async (program, ...args) => {
    try {
      return (await promisify(execFile)(program, args, { cwd: project, env })).stdout.trim();
    } catch (error) {
      assert.fail(`${error.message}\n${error.stdout}`);
    }
  };
  const runsAJob = async (file, kind) => assert.equal(await run("node", file, kind), `ran ${kind}`);

  // A copy is packed, since packing in place would build `dist` again under the other tests.
  const copy = join(folder, "copy");
  for (const path of ["dist", "package.json"])
    cpSync(inPackage(path), join(copy, path), { recursive: true });
  cpSync(inPackage("test/tools/programs"), project, { recursive: true });
  writeFileSync(join(project, "package.json"), "{}");
  await run("npm", "pkg", "delete", "scripts", "--prefix", copy);
  const tarball = join(project, await run("npm", "pack", "--silent", copy));
  await run("npm", "install", "--offline", "--no-audit", tarball);
  const required = readFileSync(join(project, "worker.mjs"), "utf8").replace(
    /import (.*) from (.*);/,
    "const $1 = require($2);",
  );
  writeFileSync(join(project, "worker.cjs"), required);

  const checks = {
    "passes publint": () => run(tool("publint"), "--strict", tarball),
    "has the right types for each way to resolve it": () => run(tool("attw"), tarball),
    "loads in Jest": () => run(tool("jest"), "--cacheDirectory", join(folder, "jest")),
    "is one copy for `import` and `require`": async () => {
      const same =
        'import("warrener").then((it) => console.log(it.Outcome === require("warrener").Outcome))';
      assert.equal(await run("node", "--eval", same), "true");
    },
  };
  for (const module of ["commonjs", "node16"]) {
    checks[`compiles with tsc to ${module}, and loads`] = async () => {
      await run(
        tool("tsc"),
        "--strict",
        "--skipDefaultLibCheck",
        "--target",
        "es2022",
        "--module",
        module,
        "--outDir",
        module,
        "typed.ts",
      );
      await run("node", join(module, "typed.js"));
    };
  }
  for (const [format, extension] of Object.entries({ cjs: "cjs", esm: "mjs" })) {
    checks[`runs in esbuild's ${format} bundle`] = async () => {
      const file = join(bundles, `esbuild.${extension}`);
      await run(
        inPackage("node_modules/.bin/esbuild"),
        "worker.mjs",
        "--bundle",
        "--minify",
        "--platform=node",
        `--format=${format}`,
        `--outfile=${file}`,
      );
      await runsAJob(file, `esbuild-${format}`);
    };
    checks[`runs in ncc's ${format} bundle`] = async () => {
      const out = join(bundles, format);
      await run(tool("ncc"), "build", `worker.${extension}`, "--no-cache", "--out", out);
      await runsAJob(join(out, `index.${extension}`), `ncc-${format}`);
    };
  }
  await Promise.all(Object.entries(checks).map(([title, check]) => t.test(title, check)));
});
