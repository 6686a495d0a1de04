// Keeps the test files that a probe selects. node_hook.cjs sets this as jest's `filter`.
"use strict";

const { jest } = require("./node_hook.cjs");

module.exports = (files) => {
  const selected = files.filter((file) => jest.channel.isSelected(file));
  // jest 30 expects paths, and earlier versions expect objects. Each ignores the other form.
  return { filtered: [...selected, ...selected.map((test) => ({ test }))] };
};
