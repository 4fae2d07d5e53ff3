//! JSON-RPC on standard input and output, one message per line. An invalid line gets an error
//! reply, so that its sender does not wait for ever.

use std::io;
use std::io::{BufRead, Write};

use rmcp::RoleServer;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, channel};

/// Parses one line. Returns `None` for a line that needs no reply. An `Err` holds the error reply to send.
pub(super) fn parse(line: &[u8]) -> Result<Option<ClientJsonRpcMessage>, Value> {
    let refusal = |id: &Value, code: i32, message: &str| json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}});
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if line.is_empty() {
        return Ok(None);
    }
    let value: Value =
        serde_json::from_slice(line).map_err(|_| refusal(&Value::Null, -32700, "Parse error"))?;
    match serde_json::from_slice(line) {
        Ok(message) => Ok(Some(message)),
        Err(_) if value["method"].is_string() && value.get("id").is_none() => Ok(None),
        Err(_) => Err(refusal(&value["id"], -32600, "Invalid request")),
    }
}

fn print(message: &Value) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(format!("{message}\n").as_bytes()).and_then(|()| output.flush())
}

pub(super) struct Lines(Receiver<ClientJsonRpcMessage>);

impl Lines {
    pub(super) fn start() -> Self {
        let (sender, messages) = channel(16);
        std::thread::spawn(move || {
            io::stdin().lock().split(b'\n').map_while(Result::ok).try_for_each(|line| match parse(&line) {
                Ok(message) => message.map_or(Some(()), |message| sender.blocking_send(message).ok()),
                Err(refusal) => print(&refusal).ok(),
            })
        });
        Self(messages)
    }
}

impl Transport<RoleServer> for Lines {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let written = tokio::task::spawn_blocking(move || print(&json!(message)));
        async { written.await? }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.0.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
