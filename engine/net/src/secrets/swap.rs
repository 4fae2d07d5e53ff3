//! Puts values into a request's headers and query, and takes them out of a response. A request's body is never changed,
//! because a server may store it or quote it back.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bstr::ByteSlice;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use hyper::http::uri::Uri;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Value;
use super::login::Field;
use super::placeholder::random_part;

pub(super) const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone)]
pub struct Swap {
    pub variable: String,
    pub placeholder: String,
    /// `None` if the value is not known, as after a restart.
    pub value: Option<Value>,
    pub field: Option<Field>,
}

/// Replaces values by their placeholders in a response that arrives in pieces.
#[derive(Default)]
pub struct Scrubber {
    /// Each form in which a value is sent, with what the sandbox gets instead.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The end of what has arrived, if a value may begin there.
    held: Vec<u8>,
}

impl Swap {
    /// Takes over the claims with which `request` has this placeholder, if it is that of a JSON web token.
    pub fn follow_claims(&mut self, request: &Parts) {
        if !self.placeholder.starts_with("eyJ") {
            return;
        }
        let ending = format!(".{}", random_part(&self.placeholder));
        let headers = request.headers.values().filter_map(|own| own.to_str().ok());
        let mut words =
            headers.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)));
        if let Some(word) = words.find(|word| word.ends_with(&ending)) {
            word.clone_into(&mut self.placeholder);
        }
    }

    pub fn is_in(&self, request: &Parts) -> bool {
        let has = |text: &[u8]| text.contains_str(&self.placeholder);
        request.uri.query().is_some_and(|query| has(query.as_bytes()))
            || request
                .headers
                .values()
                .any(|own| has(own.as_bytes()) || basic(own).is_some_and(|own| has(&own)))
    }
}

/// The `user:password` of Basic authentication.
fn basic(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = header.as_bytes().split_once_str(" ")?;
    STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case(b"basic"))
}

fn replace_in(header: &mut HeaderValue, pairs: impl Iterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>) {
    let text = pairs.fold(header.as_bytes().to_vec(), |text, (old, new)| text.replace(old, new));
    // Neither a value nor a placeholder has a byte that a header cannot hold.
    *header = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
}

/// Swaps the known values into `request`, and returns the scrubber for its response.
pub fn put_in(request: &mut Parts, swaps: &[Swap]) -> Scrubber {
    let known =
        Vec::from_iter(swaps.iter().filter_map(|swap| Some((&swap.placeholder, &swap.value.as_ref()?.0))));
    let escaped = Vec::from_iter(
        known
            .iter()
            .map(|&(placeholder, value)| (placeholder, utf8_percent_encode(value, IN_QUERY).to_string())),
    );
    let mut scrubber = Scrubber::default();
    for header in request.headers.values_mut() {
        let Some(typed) = basic(header) else {
            replace_in(header, known.iter().copied());
            continue;
        };
        let real =
            known.iter().fold(typed.clone(), |text, (placeholder, value)| text.replace(placeholder, value));
        if real != typed {
            let [typed, real] = [typed, real].map(|text| STANDARD.encode(text));
            replace_in(header, [(&typed, &real)].into_iter());
            scrubber.add(&real, &typed);
        }
    }
    if let Some((path, query)) = request.uri.to_string().split_once('?') {
        let query = escaped
            .iter()
            .fold(query.to_owned(), |text, (placeholder, value)| text.replace(*placeholder, value));
        // A target that has grown too long keeps its placeholders.
        request.uri = format!("{path}?{query}").parse().unwrap_or_else(|_| Uri::clone(&request.uri));
    }
    known.iter().for_each(|(placeholder, value)| scrubber.add(value, placeholder));
    escaped.iter().for_each(|(placeholder, value)| scrubber.add(value, placeholder));
    scrubber
}

impl Scrubber {
    fn add(&mut self, real: &str, shown: &str) {
        if self.pairs.iter().all(|(known, _)| known != real.as_bytes()) {
            self.pairs.push((real.into(), shown.into()));
            // One value may hold another.
            self.pairs.sort_by_key(|(real, _)| std::cmp::Reverse(real.len()));
        }
    }

    pub fn keeps_length(&self) -> bool {
        self.pairs.iter().all(|(real, shown)| real.len() == shown.len())
    }

    pub fn scrub_headers(&self, headers: &mut HeaderMap) {
        headers
            .values_mut()
            .for_each(|header| replace_in(header, self.pairs.iter().map(|(real, shown)| (real, shown))));
    }

    /// Returns all that can be passed on now. Only an end that is the beginning of a value waits for the next piece.
    pub fn pass(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(piece);
        let (mut passed, mut rest) = (Vec::with_capacity(text.len()), &text[..]);
        loop {
            let open = self.open_end(rest);
            let first = self
                .pairs
                .iter()
                .filter_map(|pair| Some((rest.find(&pair.0)?, pair)))
                .min_by_key(|(at, _)| *at);
            match first.filter(|(at, _)| *at < open) {
                Some((at, (real, shown))) => {
                    passed.extend(rest[..at].iter().chain(shown));
                    rest = &rest[at + real.len()..];
                }
                None => {
                    passed.extend_from_slice(&rest[..open]);
                    self.held = rest[open..].to_vec();
                    return passed;
                }
            }
        }
    }

    /// Where the end of `text` begins that more bytes could make a value of.
    fn open_end(&self, text: &[u8]) -> usize {
        let begun =
            |(real, _): &(Vec<u8>, _)| (1..real.len()).rev().find(|&length| text.ends_with(&real[..length]));
        text.len() - self.pairs.iter().filter_map(begun).max().unwrap_or(0)
    }

    /// What was still held when the response ended.
    pub fn finish(&mut self) -> Vec<u8> {
        self.pairs
            .iter()
            .fold(std::mem::take(&mut self.held), |text, (real, shown)| text.replace(real, shown))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn swap(placeholder: &str, value: &str) -> Swap {
        Swap {
            field: None,
            variable: "KEY".to_owned(),
            placeholder: placeholder.to_owned(),
            value: Some(Value(value.to_owned())),
        }
    }

    #[test]
    fn values_go_into_headers_and_the_query_and_come_out_in_each_form() {
        let basic = |text| format!("Basic {}", STANDARD.encode(text));
        let request = hyper::Request::get("/FAKE?key=FAKE&b=1")
            .header("x-key", "a FAKE")
            .header("authorization", basic("me:FAKE"));
        let (mut request, swaps) = (request.body(()).unwrap().into_parts().0, [swap("FAKE", "re/al+")]);
        assert!(swaps[0].is_in(&request));
        let mut scrubber = put_in(&mut request, &swaps);
        let sent = format!("{} {:?}", request.uri, Vec::from_iter(request.headers.values()));
        assert_eq!(sent, format!(r#"/FAKE?key=re%2Fal%2B&b=1 ["a re/al+", "{}"]"#, basic("me:re/al+")));
        assert_eq!(
            scrubber.pass(sent.as_bytes()).as_bstr(),
            format!(r#"/FAKE?key=FAKE&b=1 ["a FAKE", "{}"]"#, basic("me:FAKE"))
        );
    }

    #[test]
    fn a_value_is_found_wherever_the_pieces_are_cut_and_other_text_does_not_wait() {
        let new =
            || put_in(&mut hyper::Request::new(()).into_parts().0, &[swap("1", "abab"), swap("2", "ababcd")]);
        for size in 1..30 {
            let mut scrubber = new();
            let mut passed = Vec::from_iter(
                b"aabab ababcd abababab aba abab".chunks(size).flat_map(|piece| scrubber.pass(piece)),
            );
            passed.extend(scrubber.finish());
            assert_eq!(passed.as_bstr(), "a1 2 11 aba 1", "{size}");
        }
        assert_eq!(new().pass(b"data: a\n\n"), b"data: a\n\n");
    }
}
