// Preloaded into each Node process of a run. It hooks jest, vitest and node:test, and reads and
// writes the same files as channel.py. A probe runs whole files, because a JavaScript test often
// depends on an earlier one in its file. The syntax is that of Node 8.
"use strict";

const fs = require("fs");
const Module = require("module");
const path = require("path");

const MAX_LINES = 60; // These two limits are those of channel.py.
const MAX_LINE_LENGTH = 1000;
const NODE_TEST_FILE = /(^|[/])(test[/].+|test-[^/]+|([^/]+[._-])?test)\.[cm]?js$/;
const PLAIN_PATH = /^(\w[\w.-]*[/])*\w[\w.-]*$/; // No hidden directory, and no glob syntax.
const VITEST_BOOLEAN_OPTION =
  /^(--no-.*|-[uw]|--(allowOnly|coverage|coverage\.enabled|dom|globals|isolate|logHeapUsage|passWithNoTests|run|silent|typecheck|update|watch))$/;

const sessionDirectory = process.env.BATTEN_TEST_SESSION;

class Channel {
  constructor(runner) {
    const settings = JSON.parse(fs.readFileSync(path.join(sessionDirectory, "settings.json")));
    const tests = settings.selections[runner];
    this.runner = runner;
    this.root = settings.root;
    this.directory = process.cwd();
    this.startTime = process.uptime();
    // Undefined if every test should run. Empty in a probe of another runner's tests.
    this.selectedFiles = tests && tests.map((test) => path.join(this.root, test.split(" > ")[0]));
  }

  isSelected(file) {
    return !this.selectedFiles || this.selectedFiles.includes(file);
  }

  writeRecord(event, fields) {
    const line = JSON.stringify(Object.assign({ runner: this.runner, event }, fields));
    ignoreErrors(() => fs.appendFileSync(path.join(sessionDirectory, "records.jsonl"), `${line}\n`));
  }

  recordFinish() {
    this.writeRecord("finished", { seconds: process.uptime() - this.startTime });
  }

  // Record that `file` ran. Each of its `failures` has the `names` of a test and an `excerpt`.
  recordFile(file, failures, program, options, seconds) {
    const relativePath = path.relative(this.root, file);
    if (seconds) this.writeRecord("timed", { test: relativePath, seconds });
    for (const { names, excerpt } of failures) {
      this.writeRecord("failed", {
        test: [relativePath, ...names].join(" > "),
        excerpt: excerpt.split("\n", MAX_LINES).map((line) => line.slice(0, MAX_LINE_LENGTH)).join("\n"),
        directory: path.relative(this.root, this.directory) || ".",
        program,
        options,
        argument: path.relative(this.directory, file),
      });
    }
    if (this.selectedFiles) this.writeRecord("covered", { test: relativePath });
  }
}

// An unknown version of a runner must still run its tests.
function ignoreErrors(action) {
  try {
    action();
  } catch (error) {}
}

// Remove this hook from the environment, so that a run which a test starts is not instrumented.
function hideSession() {
  const options = (process.env.NODE_OPTIONS || "").replace(/--require "[^"]*node_hook\.cjs" ?/g, "");
  if (options) process.env.NODE_OPTIONS = options;
  else delete process.env.NODE_OPTIONS;
  delete process.env.BATTEN_TEST_SESSION;
}

// jest and vitest default to one worker fewer than this count. A configured count still applies.
function limitWorkers() {
  const os = require("os");
  const coreCount = Number(process.env.BATTEN_MAX_WORKERS) + 1;
  if (!coreCount) return;
  const { availableParallelism, cpus } = os;
  os.cpus = () => cpus().slice(0, coreCount);
  if (availableParallelism) os.availableParallelism = () => Math.min(coreCount, availableParallelism());
}

// Return the options in `argv` that choose the runner's configuration, with their values.
function findConfigOptions(argv) {
  const isMatch = (word) => /^(-c|--config|--dir|--env|--environment|--root|--rootDir)$/.test(word);
  return argv.filter((word, index) => isMatch(word.split("=")[0]) || isMatch(argv[index - 1]));
}

// Return a program that runs `runner` with this process's Node options, as ESM under jest needs.
function getProgram(runner) {
  const flags = process.execArgv.filter((flag) => /^--experimental-/.test(flag));
  const options = [process.env.NODE_OPTIONS, ...flags].filter(Boolean).join(" ");
  return [...(options ? ["env", `NODE_OPTIONS=${options}`] : []), "npx", runner];
}

// Options on the command line would replace the configured reporters, so this edits the config.
function hookJest() {
  const load = Module._load;
  Module._load = function (request, parent) {
    const exported = load.apply(this, arguments);
    if (request !== "jest-config" || !/@jest[/]core/.test(parent && parent.filename)) return exported;
    const readConfigs = (...args) => {
      const configs = exported.readConfigs(...args);
      return configs.then ? configs.then(editJestConfigs) : editJestConfigs(configs);
    };
    return Object.create(exported, { readConfigs: { value: readConfigs } });
  };
}

function editJestConfigs(configs) {
  ignoreErrors(() => {
    const channel = new Channel("jest");
    hideSession();
    const reporters = configs.globalConfig.reporters || [["default", {}]];
    const changes = { reporters: [...reporters, [path.join(__dirname, "jest_reporter.cjs"), {}]] };
    if (channel.selectedFiles) {
      const filter = path.join(__dirname, "jest_filter.cjs");
      const unrestricted = { bail: 0, collectCoverage: false, coverageThreshold: undefined };
      Object.assign(changes, unrestricted, { filter, passWithNoTests: true, shard: undefined });
    }
    const options = [...findConfigOptions(process.argv), "--coverage=false", "--runTestsByPath"];
    const program = /(^|[/])jest(\.js)?$/.test(process.argv[1]) ? getProgram("jest") : [];
    exports.jest = { channel, program, options };
    configs.globalConfig = Object.freeze(Object.assign({}, configs.globalConfig, changes));
  });
  return configs;
}

function hookVitest(script) {
  const channel = new Channel("vitest");
  hideSession();
  const options = ["run", ...findConfigOptions(process.argv)];
  if (channel.selectedFiles) narrowVitest(channel);
  // Every terminal reporter inherits `reportSummary`, and adding one would replace the user's.
  const { version } = require(path.join(script, "../package.json"));
  const entry = /^([0-3]|4\.0)\./.test(version) ? "vitest/reporters" : "vitest/node";
  const url = require("url").pathToFileURL(Module.createRequire(script).resolve(entry));
  const patchReporter = ({ DefaultReporter }) => {
    const base = Object.getPrototypeOf(DefaultReporter.prototype);
    const { onTestModuleEnd, reportSummary } = base;
    const recordFile = (file, seconds) =>
      channel.recordFile(file.filepath, listVitestFailures(file, []), getProgram("vitest"), options, seconds);
    // From vitest 3, a failure is known as soon as its file ends.
    base.onTestModuleEnd = onTestModuleEnd && function (testModule) {
      ignoreErrors(() => testModule.task.result.state === "fail" && recordFile(testModule.task));
      return onTestModuleEnd.apply(this, arguments);
    };
    base.reportSummary = function (files) {
      ignoreErrors(() => {
        for (const file of files.filter((file) => /pass|fail|skip/.test((file.result || {}).state))) {
          const phases = [file.prepareDuration, file.setupDuration, file.collectDuration, file.result.duration];
          recordFile(file, phases.reduce((sum, duration) => sum + (duration || 0), 0) / 1000);
        }
        channel.recordFinish();
      });
      return reportSummary.apply(this, arguments);
    };
  };
  new Function("url", "return import(url)")(url.href).then(patchReporter).catch(() => {});
}

// Replace the file filters in `process.argv` with the selected files that match them.
function narrowVitest(channel) {
  const words = process.argv.slice(2);
  const options = [];
  const filters = [];
  for (let index = 0; index < words.length; index++) {
    const word = words[index];
    const takesValue = !word.includes("=") && !VITEST_BOOLEAN_OPTION.test(word);
    if (!word.startsWith("-")) filters.push(word);
    else options.push(takesValue && /^[^-]/.test(words[index + 1] || "") ? [word, words[++index]] : [word]);
  }
  if (/^(bench|init|list|related)$/.test(filters[0])) return;
  if (/^(dev|run|watch)$/.test(filters[0])) filters.shift();
  const matchesFilter = (file) => (filter) =>
    file.toLowerCase().includes(path.normalize(filter).toLowerCase()) || file.startsWith(path.resolve(filter));
  const files = channel.selectedFiles.filter((file) => !filters.length || filters.some(matchesFilter(file)));
  if (!files.length) process.exit(0);
  const kept = options.filter(([name]) => !/^--(bail|coverage|passWithNoTests|shard)\b/.test(name));
  const added = ["--bail=0", "--coverage.enabled=false", "--passWithNoTests"];
  process.argv.splice(2, words.length, "run", ...new Set(files), ...[].concat(...kept), ...added);
}

function listVitestFailures(task, names) {
  const errors = (task.result && task.result.state === "fail" && task.result.errors) || [];
  const excerpt = errors.map((error) => [error.stack || error.message, error.diff || ""].join("\n")).join("\n");
  const children = (task.tasks || []).map((child) => listVitestFailures(child, [...names, child.name]));
  return (errors.length ? [{ names, excerpt }] : []).concat(...children);
}

// Remove the unselected files from the arguments of `node --test`. If it has no arguments, name the
// selected files, provided that every version of Node would discover them.
function narrowNodeTest(channel) {
  if (process.execArgv.some((option) => option.startsWith("--test-shard"))) return;
  const isFile = (name) => fs.existsSync(name) && fs.statSync(name).isFile();
  let names = process.argv.slice(1);
  if (names.length) {
    names = names.filter((name) => !isFile(name) || channel.isSelected(fs.realpathSync(name)));
  } else {
    names = [...new Set(channel.selectedFiles)].filter(isFile).map((file) => path.relative(".", file));
    if (!names.every((name) => PLAIN_PATH.test(name) && NODE_TEST_FILE.test(name))) return;
  }
  if (!names.length) process.exit(0);
  process.argv.splice(1, Infinity, ...names);
}

// `node --test` starts one process for each file. In a probe, `true` replaces each unselected file
// that Node still finds, as it does in a directory or through a glob.
function hookNodeTestRunner() {
  const channel = new Channel("node");
  process.on("exit", () => channel.recordFinish());
  if (!channel.selectedFiles) return;
  narrowNodeTest(channel);
  const { prototype } = require("child_process").ChildProcess;
  const { spawn } = prototype;
  prototype.spawn = function (options) {
    ignoreErrors(() => {
      const isTestFile = options.envPairs.some((pair) => pair.startsWith("NODE_TEST_CONTEXT="));
      const file = fs.realpathSync(options.args[options.args.length - 1]);
      if (isTestFile && !channel.isSelected(file)) Object.assign(options, { file: "true", args: ["true"] });
    });
    return spawn.call(this, options);
  };
}

function hookNodeTest(file) {
  const channel = new Channel("node");
  hideSession();
  if (!channel.isSelected(file)) process.exit(0);
  const options = [...process.execArgv, "--test"];
  process.on("exit", (status) => {
    const failures = status || process.exitCode ? [{ names: [], excerpt: "" }] : [];
    channel.recordFile(file, failures, ["node"], options, process.uptime());
    channel.writeRecord("finished");
  });
}

function installHooks() {
  if (sessionDirectory && process.execArgv.includes("--test")) hookNodeTestRunner();
  const script = fs.realpathSync(process.argv[1]);
  const isVitest = /[/]vitest[/]vitest\.mjs$/.test(script);
  const isJest = /[/](jest|jest-cli)[/]bin[/]jest\.js$|[/]scripts[/]test\.js$/.test(script);
  if (isVitest || isJest) limitWorkers();
  if (!sessionDirectory) return;
  if (process.env.NODE_TEST_CONTEXT) hookNodeTest(script);
  else if (isVitest) hookVitest(script);
  else if (isJest) hookJest();
  else if (fs.existsSync(path.join(sessionDirectory, "bin/node"))) {
    // The shim removed itself from PATH, and a package manager's scripts need it.
    process.env.PATH = `${path.join(sessionDirectory, "bin")}:${process.env.PATH}`;
  }
}

exports.ignoreErrors = ignoreErrors;
ignoreErrors(installHooks);
