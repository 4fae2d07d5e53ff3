//! Fuzzes what a guest sends on the channel: the frames, and the bytes of the connections inside them.

use belay_wire::{ToHost, frame};

use crate::inspect::{Forwarding, Inspector};
use crate::target::Host;

pub fn run(input: &[u8]) -> bool {
    let (mut frames, mut is_understood) = (frame::Reader::new(input), false);
    while let Some(message) = frames.read::<ToHost>().unwrap() {
        let again = frame::encode(&message).unwrap();
        assert_eq!(frame::Reader::new(&again[..]).read().unwrap().as_ref(), Some(&message));
        if let ToHost::Connect { host, .. } = &message {
            Host::parse(host);
        }
        is_understood = true;
    }
    let Some((&cut, stream)) = input.split_first() else { return false };
    for is_proxied in [false, true] {
        let forwarding =
            is_proxied.then(|| Forwarding { authority: "a.test".to_owned(), headers: String::new() });
        let mut inspector = Inspector::new(forwarding, |_| {
            is_understood = true;
            Ok(())
        });
        for piece in stream.chunks(usize::from(cut) + 1) {
            let Ok(passed) = inspector.pass(piece.to_vec()) else { break };
            assert!(is_proxied || passed == piece);
        }
    }
    is_understood
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("channel", run);
}
