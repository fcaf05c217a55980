// All tests run in one process, so that they share one broker.

import "./json.test.js";
import "./calls.test.js";
import "./client.test.js";
import "./worker.test.js";
import "./package.test.js";
