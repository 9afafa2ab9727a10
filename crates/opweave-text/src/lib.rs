//! Reads JSON, TOML and YAML files as people save them, with errors that give file, line and a hint.
