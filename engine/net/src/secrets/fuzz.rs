//! Fuzzes what belay itself reads in a request and its response. hyper and rustls parse the rest.

use std::path::Path;

use bstr::ByteSlice;

use super::Value;
use super::stored::Document;
use super::swap::{Swap, put_in};

const VALUE: &str = "real/value";

/// The input is the size of the response's pieces, and then a line each for the target, a header and the response.
pub fn run(input: &[u8]) -> bool {
    let Some((&cut, text)) = input.split_first() else { return false };
    let [target, header, body] = Vec::from_iter(text.splitn_str(3, "\n"))[..] else { return false };
    let Ok(request) = hyper::Request::get(target).header("authorization", header).body(()) else {
        return false;
    };
    super::login::with_token(body, "PLACEHOLDER", VALUE);
    super::ssh::signature(body);
    Document::parse(Path::new("answer.json"), body).into_iter().for_each(|own| drop(own.stand_in(|_| None)));
    let swaps = [Swap {
        field: None,
        variable: "KEY".to_owned(),
        placeholder: "PLACEHOLDER".to_owned(),
        value: Some(Value(VALUE.to_owned())),
    }];
    let (mut request, before) = (request.clone().into_parts().0, request.into_parts().0);
    let mut scrubber = put_in(&mut request, &swaps);
    assert_eq!(request.uri.path(), before.uri.path());
    assert!(swaps[0].is_in(&before) || request.headers == before.headers);

    let whole = [scrubber.pass(body), scrubber.finish()].concat();
    let mut pieces = Vec::from_iter(body.chunks(usize::from(cut) + 1).flat_map(|piece| scrubber.pass(piece)));
    pieces.extend(scrubber.finish());
    assert!(pieces == whole && !whole.contains_str(VALUE));
    swaps[0].is_in(&before)
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("secrets", run);
}
