import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target"] },
  js.configs.recommended,
  { files: ["server/console/page/*.js"], languageOptions: { globals: { ...globals.browser, maplibregl: "readonly", topojson: "readonly" } } },
  { files: ["tests/browser/*.js"], languageOptions: { globals: globals.node } },
];
