//! QMP, QEMU's control protocol, which sends one JSON value on each line.

use std::io;
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Qmp {
    socket: BufReader<UnixStream>,
    /// The status in the last migration event.
    migration: Option<String>,
    pub version: String,
}

impl Qmp {
    pub(super) fn connect(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        let mut qmp = Self { socket: BufReader::new(socket), migration: None, version: String::new() };
        let version = &qmp.receive()?["QMP"]["version"]["qemu"];
        qmp.version = format!("{}.{}.{}", version["major"], version["minor"], version["micro"]);
        qmp.execute("qmp_capabilities", json!({}))?;
        // `x-ignore-shared` leaves guest memory out of the migration data.
        let capabilities =
            ["x-ignore-shared", "events"].map(|name| json!({"capability": name, "state": true}));
        qmp.execute("migrate-set-capabilities", json!({ "capabilities": capabilities }))?;
        Ok(qmp)
    }

    pub(super) fn execute(&mut self, command: &str, arguments: Value) -> io::Result<()> {
        self.socket
            .get_ref()
            .write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes())?;
        self.await_reply()
    }

    /// Runs a migration `command` over a new socket, whose other end `transfer` reads or writes.
    pub(super) fn migrate(
        &mut self,
        command: &str,
        transfer: impl FnOnce(&UnixStream) -> io::Result<()>,
    ) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIMEOUT))?;
        let request = json!({"execute": "getfd", "arguments": {"fdname": "state"}}).to_string();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let descriptors = [theirs.as_fd()];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(
            self.socket.get_ref(),
            &[IoSlice::new(request.as_bytes())],
            &mut attached,
            SendFlags::NOSIGNAL,
        )?;
        self.await_reply()?;
        drop(theirs);

        self.migration = None;
        self.execute(command, json!({"uri": "fd:state"}))?;
        transfer(&ours)?;
        drop(ours);
        loop {
            match self.migration.as_deref() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => return Err(io::Error::other("the transfer failed")),
                _ => self.receive()?,
            };
        }
    }

    fn await_reply(&mut self) -> io::Result<()> {
        loop {
            let message = self.receive()?;
            if let Some(why) = message["error"]["desc"].as_str() {
                return Err(io::Error::other(why));
            }
            if message.get("return").is_some() {
                return Ok(());
            }
        }
    }

    fn receive(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        if self.socket.read_line(&mut line)? == 0 {
            return Err(io::Error::other("it exited"));
        }
        let message: Value = serde_json::from_str(&line)?;
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].as_str().map(str::to_owned);
        }
        Ok(message)
    }
}
