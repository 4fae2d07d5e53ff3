//! Makes the text that a sandbox gets in place of a secret. It has the secret's shape, since clients check that.

use belay_base::names::random;

use super::Value;

/// The beginnings that tell a key's kind, and are no part of its secret. A longer one comes before its own beginning.
const KINDS: &str = "sk-ant-api03- sk-ant-oat01- sk-ant-ort01- sk-ant- sk-proj- sk-svcacct- sk-or-v1- sk- sk_live_ sk_test_ \
    github_pat_ ghp_ gho_ ghu_ ghs_ ghr_ glpat- xoxb- xoxp- AIza ya29. npm_ pypi- hf_";
/// With fewer random characters, a placeholder could turn up by chance.
const MIN_RANDOM: usize = 24;
const HEXADECIMAL: &[u8] = b"0123456789abcdef";
const ALPHANUMERIC: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub fn like(Value(value): &Value) -> String {
    let kind = KINDS.split_whitespace().find(|kind| value.starts_with(kind)).unwrap_or_default();
    let (kept, rest) = value.split_at(claims_of(value).unwrap_or(kind).len());
    let alphabet =
        if rest.bytes().all(|byte| HEXADECIMAL.contains(&byte)) { HEXADECIMAL } else { ALPHANUMERIC };
    let bytes = std::iter::repeat_with(random::<64>).flatten().take(rest.len().max(MIN_RANDOM));
    kept.chars().chain(bytes.map(|byte| char::from(alphabet[usize::from(byte) % alphabet.len()]))).collect()
}

/// A JSON web token without its signature. A placeholder keeps that part, which clients read, and which is worth nothing.
fn claims_of(value: &str) -> Option<&str> {
    let (claims, signature) = value.split_at(value.rfind('.')? + 1);
    (claims.starts_with("eyJ") && claims.matches('.').count() == 2 && signature.len() >= MIN_RANDOM)
        .then_some(claims)
}

/// The part of a placeholder that never changes.
pub fn random_part(placeholder: &str) -> &str {
    placeholder.rsplit('.').next().unwrap_or_default()
}

/// The placeholder for a secret whose value is now `value`. That of a JSON web token has the new claims.
pub fn renewed(placeholder: &str, value: &str) -> String {
    match claims_of(value).filter(|_| placeholder.starts_with("eyJ")) {
        Some(claims) => format!("{claims}{}", random_part(placeholder)),
        None => placeholder.to_owned(),
    }
}

#[test]
fn a_placeholder_keeps_only_what_is_not_secret() {
    let long = "Zx9".repeat(12);
    for (kept, rest) in [
        ("sk-ant-api03-", &*long),
        ("ghp_", &long),
        ("eyJh.eyJz.", &long),
        ("", &"0f".repeat(16)),
        ("", &format!("my-own_{long}")),
    ] {
        let made = like(&Value(format!("{kept}{rest}")));
        let random = made.strip_prefix(kept).unwrap();
        assert!(random.len() == rest.len() && random[..6] != rest[..6], "{made}");
        assert_eq!(hex_only(random), hex_only(rest));
    }
    assert_eq!(like(&Value("pässword".to_owned())).len(), MIN_RANDOM);

    fn hex_only(text: &str) -> bool {
        text.bytes().all(|byte| HEXADECIMAL.contains(&byte))
    }
}
