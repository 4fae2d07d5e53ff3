//! A token that lives in a login file on the host.
//!
//! That file is the only copy. Each request gets the token that the file has at that moment. When the sandbox asks to
//! renew its tokens, belay makes the request with the file's refresh token and writes the answer to the file. So the
//! host, the sandbox and all its forks share one login, and none of them is left with a refresh token that is used up.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use belay_base::path::host_path;
use belay_base::sys::files::sync;
use bstr::BString;
use jiff::{SignedDuration, Timestamp};
use jsonc_parser::cst::{CstInputValue, CstRootNode};
use parking_lot::{Condvar, Mutex};
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::stored::{Document, WITHHELD, plain};
use super::swap::{IN_QUERY, Swap};
use super::{Value, placeholder};

/// The tokens in an OAuth server's answer.
const TOKENS: [&str; 3] = ["access_token", "refresh_token", "id_token"];
/// The fields in which logins keep the end of the access token's life, in milliseconds since 1970.
const EXPIRIES: [&str; 3] = ["expiresAt", "expiry_date", "expires"];
/// The field in which Codex keeps the time of the last renewal.
const RENEWED_AT: &str = "last_refresh";

/// How many renewals are under way.
static RENEWING: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

/// Waits for the renewals that are under way, and lets no other begin. Call this before the process exits.
pub fn finish_renewals() {
    let mut count = RENEWING.0.lock();
    RENEWING.1.wait_while(&mut count, |count| *count > 0);
    std::mem::forget(count);
}

/// Where a secret's value is kept on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub file: BString,
    /// A JSON pointer.
    pub pointer: String,
    /// For a refresh token, the one URL that gets it in a request's body. Another path of that host might store it.
    pub token_url: Option<String>,
}

impl Field {
    pub fn value_in(&self, document: &Document) -> Option<Value> {
        Value::new("", document.tree.pointer(&self.pointer)?.as_str()?).ok()
    }

    /// The pointer to the table that has the field, and the field's name.
    fn parts(&self) -> (&str, &str) {
        self.pointer.rsplit_once('/').unwrap_or_default()
    }
}

/// Whether a login's field `name` keeps what an OAuth server calls `token`: `accessToken` or `access` for `access_token`.
pub fn is_field_for(name: &str, token: &str) -> bool {
    plain(name).trim_end_matches("token") == token.trim_end_matches("_token")
}

/// Counts as one in [`RENEWING`].
struct UnderWay;

impl UnderWay {
    fn begin() -> Self {
        *RENEWING.0.lock() += 1;
        Self
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        *RENEWING.0.lock() -= 1;
        RENEWING.1.notify_all();
    }
}

/// One renewal of a login. No other sandbox can renew it while this exists.
pub(super) struct Renewal {
    file: PathBuf,
    refresh: Field,
    /// The login's tokens, each with the placeholder that the sandbox has for it.
    tokens: Vec<(Field, String)>,
    /// The refresh token that is being used.
    token: String,
    _locks: (File, UnderWay),
}

impl Renewal {
    /// Waits for the login, and returns the request's body with the real refresh token. `None` if `body` does not ask to
    /// renew with the placeholder of `swap`.
    pub(super) fn begin(swap: &Swap, all: &[Swap], body: &[u8]) -> io::Result<Option<(Self, Vec<u8>)>> {
        let Some(refresh) = swap.field.clone().filter(|_| with_token(body, &swap.placeholder, "").is_some())
        else {
            return Ok(None);
        };
        let file = host_path(&refresh.file).canonicalize()?;
        let directory = file.with_file_name("");
        // The old token is used up by the request, so the new one must have a place to go.
        tempfile::tempfile_in(&directory)?;
        let lock = File::open(directory)?;
        lock.lock()?;
        let value = Document::read(&file).and_then(|document| refresh.value_in(&document));
        let Value(token) = value.ok_or_else(|| io::Error::other("it has no refresh token"))?;
        let is_beside = |own: &Field| own.file == refresh.file && own.parts().0 == refresh.parts().0;
        let tokens = all
            .iter()
            .filter_map(|own| Some((own.field.clone().filter(is_beside)?, own.placeholder.clone())));
        let tokens = tokens.collect();
        let body = with_token(body, &swap.placeholder, &token);
        Ok(body.map(|body| (Self { file, refresh, tokens, token, _locks: (lock, UnderWay::begin()) }, body)))
    }

    /// Writes the new tokens of the server's answer to the login file, and returns the answer with placeholders.
    pub(super) fn finish(self, answer: &[u8]) -> io::Result<Vec<u8>> {
        let mut answer = Document::parse(Path::new("answer.json"), answer)
            .filter(|own| own.tree[TOKENS[0]].is_string())
            .ok_or_else(|| io::Error::other("the answer has no access token"))?;
        self.store(&answer.tree)?;
        let shown = |name: &str| {
            let (_, own) = self.tokens.iter().find(|(field, _)| is_field_for(field.parts().1, name))?;
            Some(placeholder::renewed(own, answer.tree[name].as_str()?))
        };
        let shown = TOKENS.map(|name| (name, shown(name)));
        answer
            .tree
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|name, _| !TOKENS.contains(&&**name)));
        answer.text = answer.tree.to_string();
        let mut rest: Json = serde_json::from_str(&answer.stand_in(|_| None))?;
        shown.into_iter().for_each(|(name, own)| own.into_iter().for_each(|own| rest[name] = own.into()));
        Ok(rest.to_string().into_bytes())
    }

    /// The server's refusal without the token, which it may quote. One that is not JSON is left out.
    pub(super) fn refusal(self, answer: &[u8]) -> Vec<u8> {
        let text = serde_json::from_slice::<Json>(answer).unwrap_or_default().to_string();
        let escaped = utf8_percent_encode(&self.token, IN_QUERY).to_string();
        text.replace(&self.token, WITHHELD).replace(&escaped, WITHHELD).into_bytes()
    }

    fn store(&self, answer: &Json) -> io::Result<()> {
        let changed = || io::Error::other("the login has changed its form");
        // The user has signed out or in meanwhile, and that login stays.
        let is_same =
            |own: &Document| self.refresh.value_in(own).is_some_and(|Value(token)| token == self.token);
        let Some(Document { text, .. }) = Document::read(&self.file).filter(is_same) else { return Ok(()) };
        let root = CstRootNode::parse(&text, &Default::default()).map_err(io::Error::other)?;
        let top = root.object_value().ok_or_else(changed)?;
        let mut names =
            self.refresh.parts().0.split('/').skip(1).map(|name| name.replace("~1", "/").replace("~0", "~"));
        let table =
            names.try_fold(top.clone(), |table, name| table.object_value(&name)).ok_or_else(changed)?;
        let life = answer["expires_in"].as_i64().map(SignedDuration::from_secs);
        let expiry = life.and_then(|life| Timestamp::now().checked_add(life).ok());
        for field in table.properties() {
            let name = field.name().and_then(|name| name.decoded_value().ok()).unwrap_or_default();
            let new: Option<CstInputValue> = match TOKENS.iter().find(|token| is_field_for(&name, token)) {
                Some(token) => answer[token].as_str().map(Into::into),
                None => expiry.filter(|_| EXPIRIES.contains(&&*name)).map(|at| at.as_millisecond().into()),
            };
            new.into_iter().for_each(|new| field.set_value(new));
        }
        top.get(RENEWED_AT)
            .into_iter()
            .for_each(|field| field.set_value(Timestamp::now().to_string().into()));

        let mut staged = tempfile::NamedTempFile::new_in(self.file.with_file_name(""))?;
        staged.write_all(root.to_string().as_bytes())?;
        sync(staged.as_file())?;
        Ok(staged.persist(&self.file).map(drop)?)
    }
}

/// Returns `body`, which is JSON or a form, with `token` as its refresh token. `None` unless it asks for a renewal with
/// `placeholder`: other grants would answer with tokens that the sandbox could keep.
pub(super) fn with_token(body: &[u8], placeholder: &str, token: &str) -> Option<Vec<u8>> {
    let is_own = |given: &str| given.ends_with(placeholder::random_part(placeholder));
    if let Ok(mut fields) = serde_json::from_slice::<Json>(body) {
        (fields["grant_type"] == "refresh_token" && is_own(fields["refresh_token"].as_str()?))
            .then_some(())?;
        fields["refresh_token"] = token.into();
        return Some(fields.to_string().into_bytes());
    }
    let pairs = str::from_utf8(body).ok()?.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let is_named = |name: &str, wanted: &str| percent_decode_str(name).eq(wanted.bytes());
    let (given, others): (Vec<_>, Vec<_>) = pairs.partition(|(name, _)| is_named(name, "refresh_token"));
    let grants = others.iter().filter(|(name, _)| is_named(name, "grant_type")).map(|(_, grant)| *grant);
    (grants.eq(["refresh_token"]) && matches!(given[..], [(_, own)] if is_own(own))).then_some(())?;
    let others = String::from_iter(others.iter().map(|(name, value)| format!("{name}={value}&")));
    Some(format!("{others}refresh_token={}", utf8_percent_encode(token, IN_QUERY)).into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_renewal_gets_the_refresh_token() {
        let sent = |body: &str| {
            with_token(body.as_bytes(), "PLACE", "1//a").map(|own| String::from_utf8(own).unwrap())
        };
        assert_eq!(
            sent("refresh_token=PLACE&grant_type=refresh_token&state=PLACE").unwrap(),
            "grant_type=refresh_token&state=PLACE&refresh_token=1%2F%2Fa"
        );
        assert_eq!(
            sent(r#"{"grant_type": "refresh_token", "refresh_token": "PLACE"}"#).unwrap(),
            r#"{"grant_type":"refresh_token","refresh_token":"1//a"}"#
        );
        for body in [
            "grant_type=exchange&refresh_token=PLACE",
            "grant_type=refresh_token&grant%5Ftype=exchange&refresh_token=PLACE",
            "grant_type=refresh_token&refresh_token=other",
            r#"{"grant_type": "refresh_token", "code": "PLACE"}"#,
            "[]",
        ] {
            assert_eq!(sent(body), None, "{body}");
        }
    }

    #[test]
    fn the_file_gets_the_new_tokens_and_the_sandbox_keeps_its_placeholders() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("auth.json");
        let old = r#"{"own": {"type": "oauth", "access": "access-1", "refresh": "refresh-1", "expires": 1}, "other": {"access": "kept"}}"#;
        std::fs::write(&file, old).unwrap();
        let swaps = [("access", "eyJh.eyJo.SIGNED"), ("refresh", "PLACE")].map(|(name, placeholder)| Swap {
            variable: name.to_owned(),
            placeholder: placeholder.to_owned(),
            value: None,
            field: Some(Field {
                file: file.to_str().unwrap().into(),
                pointer: format!("/own/{name}"),
                token_url: None,
            }),
        });
        let begin = || {
            Renewal::begin(&swaps[1], &swaps, b"grant_type=refresh_token&refresh_token=PLACE")
                .unwrap()
                .unwrap()
        };
        assert!(begin().0.finish(b"<html>").is_err() && std::fs::read_to_string(&file).unwrap() == old);

        let access = format!("eyJh.eyJn.{}", "2".repeat(30));
        let answer = serde_json::json!({"access_token": access, "refresh_token": "refresh-2", "id_token": "identity-2",
            "device_secret": "secret-2", "expires_in": 60});
        let shown = begin().0.finish(answer.to_string().as_bytes()).unwrap();
        assert_eq!(
            String::from_utf8(shown).unwrap(),
            r#"{"access_token":"eyJh.eyJn.SIGNED","device_secret":"withheld-by-belay","expires_in":60,"refresh_token":"PLACE"}"#
        );
        assert!(begin().1.ends_with(b"=refresh-2"));
        let new = Document::read(&file).unwrap().tree;
        assert!(new["own"]["access"] == access && new["other"]["access"] == "kept");
        assert!(new["own"]["expires"].as_i64().unwrap() > Timestamp::now().as_millisecond());
    }
}
