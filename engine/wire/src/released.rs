//! Checks that the protocol stays compatible with the released version, which saved machines speak.

use std::fmt::Debug;

use serde::de::DeserializeOwned;

use crate::{Attachment, Input, Output, Task, ToGuest, ToHost, inside, replace, tcp};

/// Describes each variant of `T` by decoding its number followed by bytes of 1. The result shows the order of the
/// variants and of their fields.
fn variants<T: DeserializeOwned + Debug>() -> Vec<String> {
    let name = std::any::type_name::<T>().rsplit("::").next().unwrap();
    let decode = |number| {
        let bytes = [&[number][..], &[1; 400]].concat();
        let (value, rest) = postcard::take_from_bytes::<T>(&bytes).ok()?;
        Some(format!("{name} {number} in {} bytes: {value:?}", bytes.len() - rest.len()))
    };
    (0..100).filter_map(decode).collect()
}

#[test]
fn every_message_of_protocol_1_means_what_it_did() {
    let known = [
        variants::<ToGuest>(),
        variants::<ToHost>(),
        variants::<Task>(),
        variants::<Attachment>(),
        variants::<Input>(),
        variants::<Output>(),
        variants::<tcp::Segment>(),
        variants::<inside::RestoreCause>(),
        variants::<replace::Action>(),
    ]
    .concat();
    let released = include_str!("../../../tests/fixtures/format-1/protocol");
    let changed = Vec::from_iter(released.lines().filter(|line| !known.iter().any(|own| own == line)));
    assert!(changed.is_empty() && !released.is_empty(), "{changed:#?} are not among\n{}\n", known.join("\n"));
}
