//! The peer for the machine benchmark: QEMU's own snapshots, of the same guest on the same accelerator.
//!
//! belay boots the guest and runs its commands. A wrapper script gives QEMU memory that belay does not own, a qcow2
//! overlay on the disk, and a second control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use belay_tests::World;
use serde_json::{Value, json};

use crate::machine::{Cost, Subject, answer};
use crate::time;

const WRAPPER: &str = r#"#!/bin/bash
words=()
for word; do
    [[ $word == memory-backend-file* ]] && word=memory-backend-ram,id=ram,size=1G
    words+=("${word/driver=nbd,node-name=disk/driver=nbd,node-name=base,read-only=on}")
    [[ $word == driver=nbd* ]] &&
        words+=(-blockdev "driver=qcow2,node-name=disk,backing=base,file.driver=file,file.filename=${0%/*}/disk")
done
exec qemu-system-x86_64 "${words[@]}" -qmp "unix:${0%/*}/control,server=on,wait=off"
"#;

pub(crate) struct Savevm {
    world: World,
    control: BufReader<UnixStream>,
    snapshots: usize,
}

impl Savevm {
    pub(crate) fn start() -> Self {
        let mut world = World::with_image();
        world.run("sandbox create web --memory 1G --driver qemu");
        world.run("sandbox stop web");
        world.wrap_qemu(WRAPPER);
        world.set("BELAY_CONFINE_QEMU", "0");
        world.sh("qemu-img create -q -f qcow2 ../tmp/bin/disk 32G");
        world.run("sandbox start web --boot");
        let control = BufReader::new(UnixStream::connect(world.path("tmp/bin/control")).unwrap());
        let mut peer = Self { world, control, snapshots: 0 };
        peer.execute(&json!({"execute": "qmp_capabilities"}));
        peer
    }

    fn execute(&mut self, request: &Value) -> Value {
        self.control.get_ref().write_all(request.to_string().as_bytes()).unwrap();
        let mut messages = (&mut self.control).lines().map(|line| line.unwrap().parse::<Value>().unwrap());
        let reply =
            messages.find(|message| message.get("return").or(message.get("error")).is_some()).unwrap();
        reply.get("return").unwrap_or_else(|| panic!("{reply}")).clone()
    }

    fn on_newest(&mut self, verb: &str) {
        let line = format!("{verb} s{}", self.snapshots);
        assert_eq!(
            self.execute(&json!({"execute": "human-monitor-command", "arguments": {"command-line": line}})),
            ""
        );
    }

    fn bytes(&self) -> u64 {
        self.world.path("tmp/bin/disk").metadata().unwrap().len()
    }
}

impl Subject for Savevm {
    fn world(&self) -> &World {
        &self.world
    }

    fn save(&mut self, cost: &mut Cost) {
        let before = self.bytes();
        self.snapshots += 1;
        cost.save = time(|| self.on_newest("savevm"));
        (cost.pause, cost.bytes) = (cost.save, self.bytes() - before);
    }

    fn go_back(&mut self, cost: &mut Cost) {
        cost.rewind = time(|| self.on_newest("loadvm")) + answer(&self.world);
    }
}
