// Records the result of each test file. node_hook.cjs adds this to jest's reporters.
"use strict";

const { ignoreErrors, jest } = require("./node_hook.cjs");

module.exports = class {
  onTestResult(test, result) {
    ignoreErrors(() => {
      const failures = result.testResults
        .filter(({ status }) => status === "failed")
        .map(({ ancestorTitles, title, failureMessages }) => ({
          names: [...ancestorTitles, title],
          excerpt: failureMessages.join("\n"),
        }));
      if (result.testExecError) failures.push({ names: [], excerpt: result.failureMessage || "" });
      const seconds = (result.perfStats.end - result.perfStats.start) / 1000;
      jest.channel.recordFile(test.path, failures, jest.program, jest.options, seconds);
    });
  }

  onRunComplete() {
    ignoreErrors(() => jest.channel.recordFinish());
  }
};
