//! The MCP server. [`tools`] describes the tools that it offers, and [`calls`] carries them out.

use belay_base::error::Remedy;
mod calls;
mod lines;
mod tools;

use std::path::PathBuf;
use std::sync::Arc;

use belay_agents::known::Agent;
use belay_backends::supervised::inside::Inside;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::progress::{Progress, Reporter};
use belay_environment as environment;
use belay_history::sandbox::{Engine, Sandbox};
use belay_tracing::TraceContext;
use belay_wire::inside::Restored;
use parking_lot::Mutex;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ClientJsonRpcMessage, ContentBlock,
    Implementation, ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError, serve_directly};
use rmcp::transport::OneshotTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::json;

use self::calls::Call;
use self::tools::{TOOLS, Tool};

const INSTRUCTIONS: &str = "belay saves and restores the whole state of a sandbox. Take a checkpoint before a risky step, \
    look at the diff after it, and undo the step or rewind if it went wrong. Both first save what they leave, so nothing is lost. They \
    cannot take back what has left the sandbox, such as a push or a request.";

pub(crate) struct Settings {
    pub(crate) readonly: bool,
    pub(crate) allow_host_exec: bool,
    pub(crate) actor: Option<String>,
}

/// The sandboxes that a client may name.
enum Reach {
    /// All machines, the folder that holds this directory, and the forks that the client has made.
    From {
        directory: Option<PathBuf>,
        forks: Mutex<Vec<Sandbox>>,
    },
    Only(Sandbox),
    /// Only the machine that the client runs in. `restored` is set if the machine was restored during the call.
    Inside {
        sandbox: Sandbox,
        directory: PathBuf,
        restored: Option<Restored>,
    },
}

#[derive(Clone)]
struct Server(Arc<(Engine, Reach, Settings)>);

/// Serves MCP requests until standard input closes.
pub(crate) fn serve(engine: &Engine, only: Option<Sandbox>, settings: Settings) -> Result<()> {
    let reach = only.map_or_else(
        || Reach::From { directory: environment::current_directory().ok(), forks: Mutex::default() },
        Reach::Only,
    );
    let server = Server(Arc::new((engine.clone(), reach, settings)));
    run(async {
        match server.serve(lines::Lines::start()).await {
            Ok(running) => running.waiting().await.map(drop).doing("serve"),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(Error::new(ErrorKind::Io, format!("cannot serve: {error}"))),
        }
    })?
}

/// Answers one message from a client inside a machine. The server keeps no state between messages, because a rewind
/// would take the client back in time but not the server.
pub(crate) fn answer_inside(inside: Inside, settings: Settings) -> Result<String> {
    let message = match lines::parse(&inside.input) {
        Ok(Some(message @ ClientJsonRpcMessage::Request(_))) => message,
        Err(refusal) => return Ok(format!("{refusal}\n")),
        _ => return Ok(String::new()),
    };
    let server = Server(Arc::new((
        inside.sandbox.engine().clone(),
        Reach::Inside { sandbox: inside.sandbox, directory: inside.directory, restored: inside.restored },
        settings,
    )));
    run(async {
        let (transport, mut replies) = OneshotTransport::<RoleServer>::new(message);
        let _running = serve_directly(server, transport, None);
        replies.recv().await.map(|reply| format!("{}\n", json!(reply))).unwrap_or_default()
    })
}

fn run<T>(work: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .doing("start the server")?
        .block_on(work))
}

impl Server {
    fn offers(&self, tool: &Tool) -> bool {
        let (_, reach, settings) = &*self.0;
        let leaves_machine = tool.makes_sandbox() && matches!(reach, Reach::Inside { .. });
        (tool.is_read_only() || !settings.readonly) && !leaves_machine
    }

    /// Returns the actor name to record for a client. A client cannot pose as a person by using "human" or "you".
    fn actor(&self, client: Option<Implementation>) -> String {
        let own =
            self.0.2.actor.clone().or(client.map(|client| client.name)).unwrap_or_default().to_lowercase();
        let known = Agent::ALL.iter().map(|agent| agent.name()).find(|name| own.starts_with(name));
        let plain: String =
            own.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.".contains(*c)).take(32).collect();
        known.unwrap_or(if matches!(&*plain, "" | "human" | "you") { "mcp" } else { &plain }).to_owned()
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("belay", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let has_choice = matches!(self.0.1, Reach::From { .. });
        Ok(ListToolsResult::with_all_items(
            TOOLS.iter().filter(|tool| self.offers(tool)).map(|tool| tool.describe(has_choice)).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = TOOLS.iter().find(|tool| tool.name == request.name && self.offers(tool));
        let tool = tool.ok_or_else(|| {
            ErrorData::invalid_params(format!("this server has no tool {:?}", request.name), None)
        })?;
        let (actor, server) = (self.actor(context.client_info()), self.clone());
        let parent = context
            .meta
            .get_traceparent()
            .and_then(|parent| TraceContext::parse(parent, context.meta.get_tracestate()));
        let (id, version) =
            (context.id.to_string(), context.protocol_version().map(|version| version.to_string()));
        let listener = Arc::new(Listener {
            is_cancelled: Box::new(move || context.ct.is_cancelled()),
            notices: Mutex::default(),
        });
        let reporter = Arc::clone(&listener);
        let outcome = tokio::task::spawn_blocking(move || {
            let (engine, reach, settings) = &*server.0;
            let engine = engine.with_reporter(reporter).with_host(|host| {
                (host.actor, host.trace_parent) = (actor, parent.or(host.trace_parent.take()))
            });
            Call { engine, reach, settings, id, version }.run(tool, request.arguments.unwrap_or_default())
        });
        let mut result = match outcome
            .await
            .map_err(|error| ErrorData::internal_error(format!("belay has a bug: {error}"), None))?
        {
            Ok(value) => CallToolResult::structured(value),
            Err(error) => {
                let hint = error.remedy().map(|remedy| format!(" ({})", advice(remedy))).unwrap_or_default();
                CallToolResult::error(vec![ContentBlock::text(format!("{error}{hint}"))])
            }
        };
        result.content.extend(
            listener.notices.lock().drain(..).map(|notice| ContentBlock::text(format!("note: {notice}"))),
        );
        Ok(result.into())
    }
}

/// Collects the engine's notices during one call, to add them to the call's result.
struct Listener {
    is_cancelled: Box<dyn Fn() -> bool + Send + Sync>,
    notices: Mutex<Vec<String>>,
}

impl Reporter for Listener {
    fn notice(&self, text: &str) {
        self.notices.lock().push(text.to_owned());
    }

    fn progress(&self, _: Progress<'_>) {}

    fn is_cancelled(&self) -> bool {
        (self.is_cancelled)()
    }
}

/// Words a remedy for an agent, in terms of the tools' arguments.
fn advice(remedy: &Remedy) -> String {
    match remedy {
        Remedy::Advice(text) | Remedy::Flag { without: text, .. } => text.clone(),
        Remedy::DiscardOr(path, advice) => {
let path = belay_base::quoting::quote(path.as_bytes());
format!("{advice}; or in a shell, `belay rewind --discard {path}` goes back without saving that")
}
        Remedy::StopOrForce => "stop it first, then call again".to_owned(),
        Remedy::KeepOrOverwrite(path) => format!(
            "`keep: [{}]` leaves that as it is, and `overwrite: true` replaces the later changes there",
            serde_json::json!(path)
        ),
        Remedy::FilesOnlyOrOverwrite => {
            "`files_only: true` takes back just the step's changes in the mounts, and `overwrite: true` the later steps too".to_owned()
        }
    }
}
