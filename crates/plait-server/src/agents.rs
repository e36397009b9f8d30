//! Pointing a coding agent at a server, through its flags and environment alone.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    net::SocketAddr,
    path::Path,
    process::Command,
    str::FromStr,
};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};

use crate::fields::new_id;

/// Agents change their ways for names that they know, and a file's name may look like one.
const MODEL: &str = "plait";
/// On a processor, a large model can take hours over a long prompt.
const TIMEOUT_MILLISECONDS: u64 = 12 * 3600 * 1000;
const KEY_VARIABLE: &str = "PLAIT_API_KEY";

/// A coding agent that plait can set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agent {
    /// Claude Code.
    Claude,
    /// OpenAI's Codex.
    Codex,
    /// OpenCode, version 1 or 2.
    OpenCode,
}

/// A server, as an agent needs to know it.
pub struct Endpoint {
    /// Where it listens.
    pub address: SocketAddr,
    /// The key that it asks for.
    pub api_key: String,
    /// The most tokens in a prompt and its reply.
    pub context: usize,
}

/// An agent's command. Keep this until the agent has ended, since it owns a file of settings.
pub struct Launch {
    /// It has not been started.
    pub command: Command,
    _settings: Option<TempPath>,
}

impl FromStr for Agent {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut agents = [Self::Claude, Self::Codex, Self::OpenCode].into_iter();
        agents.find(|agent| agent.program() == name).ok_or("expected claude, codex or opencode")
    }
}

impl Agent {
    /// The name of its program.
    pub fn program(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::OpenCode => "opencode",
        }
    }

    /// The npm package that installs it.
    pub fn package(self) -> &'static str {
        match self {
            Self::Claude => "@anthropic-ai/claude-code",
            Self::Codex => "@openai/codex",
            Self::OpenCode => "opencode-ai",
        }
    }

    /// Some versions hand their work to a background service, which would not know our settings, or
    /// would keep them afterwards. This gives the flag against that, if `program` has it.
    fn standalone_flag(self, program: &Path) -> io::Result<Option<&'static str>> {
        let flag = match self {
            Self::Claude => return Ok(None),
            Self::Codex => "--no-daemon",
            Self::OpenCode => "--standalone",
        };
        let help = Command::new(program).arg("--help").output()?.stdout;
        Ok(String::from_utf8_lossy(&help).contains(flag).then_some(flag))
    }

    /// The command that runs its `program` against `endpoint`, with its telemetry and updates off.
    pub fn launch(
        self,
        program: &Path,
        arguments: &[OsString],
        endpoint: &Endpoint,
    ) -> io::Result<Launch> {
        let mut command = Command::new(program);
        // A proxy could not reach this machine's loopback, and should not see the prompts.
        for name in ["NO_PROXY", "no_proxy"] {
            let others = env::var("NO_PROXY").or(env::var("no_proxy")).ok();
            let hosts = others.into_iter().chain([endpoint.address.ip().to_string()]);
            command.env(name, hosts.collect::<Vec<_>>().join(","));
        }
        let mut settings = None;
        match self {
            Self::Claude => settings = Some(endpoint.set_up_claude(&mut command)?),
            Self::Codex => endpoint.set_up_codex(&mut command),
            Self::OpenCode => endpoint.set_up_opencode(&mut command),
        }
        // OpenCode takes its flag after a subcommand, and Codex before one.
        let subcommand = arguments
            .first()
            .is_some_and(|first| self == Self::OpenCode && (first == "run" || first == "mini"));
        let (before, after) = arguments.split_at(subcommand.into());
        command.args(before).args(self.standalone_flag(program)?).args(after);
        Ok(Launch { command, _settings: settings })
    }
}

impl Endpoint {
    /// A key for a server that only its own agent should reach.
    pub fn new_key() -> String {
        new_id("plait-")
    }

    /// Agents keep this much of the window free for the reply.
    fn output_tokens(&self) -> usize {
        (self.context / 4).min(32_000)
    }

    fn set_up_claude(&self, command: &mut Command) -> io::Result<TempPath> {
        let timeout = TIMEOUT_MILLISECONDS.to_string();
        let variables = [
            ("ANTHROPIC_BASE_URL", &*format!("http://{}", self.address)),
            ("ANTHROPIC_AUTH_TOKEN", &self.api_key),
            ("ANTHROPIC_API_KEY", ""),
            ("ANTHROPIC_MODEL", MODEL),
            ("ANTHROPIC_DEFAULT_HAIKU_MODEL", MODEL),
            ("ANTHROPIC_DEFAULT_SONNET_MODEL", MODEL),
            ("ANTHROPIC_DEFAULT_OPUS_MODEL", MODEL),
            ("CLAUDE_CODE_SUBAGENT_MODEL", MODEL),
            ("CLAUDE_CODE_USE_BEDROCK", ""),
            ("CLAUDE_CODE_USE_FOUNDRY", ""),
            ("CLAUDE_CODE_USE_VERTEX", ""),
            ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", &self.context.to_string()),
            ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", &self.output_tokens().to_string()),
            ("API_TIMEOUT_MS", &timeout),
            ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", &timeout),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
            ("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1"),
        ];
        // The `env` of the user's settings outranks the environment, and this file outranks those.
        let mut file = NamedTempFile::with_suffix(".json")?;
        let settings = json!({"env": Value::from_iter(variables), "skipWebFetchPreflight": true});
        write!(file, "{settings}")?;
        command.envs(variables).arg("--settings").arg(file.path());
        Ok(file.into_temp_path())
    }

    fn set_up_codex(&self, command: &mut Command) {
        // These values read the same in JSON and in TOML.
        for (key, value) in [
            ("model", json!(MODEL)),
            ("model_provider", json!("plait")),
            ("model_context_window", json!(self.context)),
            ("model_providers.plait.name", json!("plait")),
            ("model_providers.plait.base_url", json!(format!("http://{}/v1", self.address))),
            ("model_providers.plait.wire_api", json!("responses")),
            ("model_providers.plait.env_key", json!(KEY_VARIABLE)),
            ("model_providers.plait.stream_idle_timeout_ms", json!(TIMEOUT_MILLISECONDS)),
            ("check_for_update_on_startup", json!(false)),
            ("analytics.enabled", json!(false)),
            ("feedback.enabled", json!(false)),
            ("web_search", json!("disabled")),
        ] {
            command.arg("--config").arg(format!("{key}={value}"));
        }
        command.env(KEY_VARIABLE, &self.api_key);
    }

    fn set_up_opencode(&self, command: &mut Command) {
        let (model, limit) = (
            format!("plait/{MODEL}"),
            json!({"context": self.context, "output": self.output_tokens()}),
        );
        let settings = json!({
            "model": model,
            "small_model": model,
            "share": "disabled",
            "autoupdate": false,
            "provider": {"plait": {
                "npm": "@ai-sdk/openai-compatible",
                "name": "plait",
                "options": {
                    "baseURL": format!("http://{}/v1", self.address),
                    "apiKey": self.api_key,
                    "timeout": TIMEOUT_MILLISECONDS,
                },
                "models": {MODEL: {"name": MODEL, "tool_call": true, "limit": limit}},
            }},
        });
        command.env("OPENCODE_CONFIG_CONTENT", settings.to_string());
        command.env("OPENCODE_DISABLE_AUTOUPDATE", "1").env("OPENCODE_DISABLE_MODELS_FETCH", "1");
    }
}
