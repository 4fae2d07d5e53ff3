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
    // A JSON web token keeps its claims, which clients read. Without its signature it is worth nothing.
    let claims = value.rsplit_once('.').filter(|(claims, signature)| {
        claims.starts_with("eyJ") && claims.matches('.').count() == 1 && signature.len() >= MIN_RANDOM
    });
    let kind = KINDS.split_whitespace().find(|kind| value.starts_with(kind)).unwrap_or_default();
    let (kept, rest) = value.split_at(claims.map_or(kind.len(), |(claims, _)| claims.len() + 1));
    let alphabet =
        if rest.bytes().all(|byte| HEXADECIMAL.contains(&byte)) { HEXADECIMAL } else { ALPHANUMERIC };
    let bytes = std::iter::repeat_with(random::<64>).flatten().take(rest.len().max(MIN_RANDOM));
    kept.chars().chain(bytes.map(|byte| char::from(alphabet[usize::from(byte) % alphabet.len()]))).collect()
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
