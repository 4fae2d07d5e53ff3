//! Reads Gemini CLI's encrypted credentials.

use std::ffi::CStr;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use serde_json::{Value, json};

/// The encrypted credentials file. Its key depends on the host name and the user name, so a machine cannot read a copy.
pub(crate) const CREDENTIALS: &str = "gemini-credentials.json";

/// The contents of [`CREDENTIALS`], in forms that work on any host.
#[derive(Debug, PartialEq)]
pub struct Credentials {
    pub api_key: Option<String>,
    /// The login, in the format of `oauth_creds.json`.
    pub login: Option<Vec<u8>>,
}

impl Credentials {
    /// Decrypts `file`. Returns `None` unless it was written by this user on this host.
    pub fn open(file: &[u8]) -> Option<Self> {
        // SAFETY: the passwd entry is read before any other call could replace it, and its name is NUL-terminated.
        let user = unsafe { CStr::from_ptr(libc::getpwuid(libc::geteuid()).as_ref()?.pw_name) }
            .to_str()
            .ok()?
            .to_owned();
        Self::decrypt(
            file,
            &format!("{}-{user}-gemini-cli", rustix::system::uname().nodename().to_str().ok()?),
        )
    }

    /// The file holds the nonce, tag and ciphertext of AES-256-GCM, in hex and separated by colons.
    fn decrypt(file: &[u8], salt: &str) -> Option<Self> {
        let parts = file.trim_ascii().split(|&byte| byte == b':').map(|part| hex::decode(part).ok());
        let [nonce, tag, sealed]: [Vec<u8>; 3] = parts.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        let mut key = [0; 32];
        scrypt::scrypt(b"gemini-cli-oauth", salt.as_bytes(), &scrypt::Params::new(14, 8, 1).ok()?, &mut key)
            .ok()?;
        let (key, mut sealed) =
            (LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).ok()?), [sealed, tag].concat());
        let text = key
            .open_in_place(Nonce::try_assume_unique_for_key(&nonce).ok()?, Aad::empty(), &mut sealed)
            .ok()?;
        let all: Value = serde_json::from_slice(text).ok()?;
        let token = |service: &str, account: &str| {
            Some(serde_json::from_str::<Value>(all[service][account].as_str()?).ok()?.get("token")?.clone())
        };
        let login = token("gemini-cli-oauth", "main-account").map(|own| {
            json!({"access_token": own["accessToken"], "refresh_token": own["refreshToken"], "token_type": own["tokenType"],
                "scope": own["scope"], "expiry_date": own["expiresAt"]})
        });
        let api_key = token("gemini-cli-api-key", "default-api-key")
            .and_then(|own| own["accessToken"].as_str().map(str::to_owned));
        Some(Self { api_key, login: login.map(|login| login.to_string().into_bytes()) })
    }
}

#[test]
fn credentials_that_node_has_encrypted_open_only_with_the_same_names() {
    let script = r#"
        const crypto = require("crypto"), nonce = crypto.randomBytes(12);
        const cipher = crypto.createCipheriv("aes-256-gcm", crypto.scryptSync("gemini-cli-oauth", "box-me-gemini-cli", 32), nonce);
        const entry = token => JSON.stringify({token});
        const text = cipher.update(JSON.stringify({
            "gemini-cli-api-key": {"default-api-key": entry({accessToken: "key"})},
            "gemini-cli-oauth": {"main-account": entry({accessToken: "a", refreshToken: "r"})},
        }), "utf8", "hex") + cipher.final("hex");
        console.log([nonce.toString("hex"), cipher.getAuthTag().toString("hex"), text].join(":"))"#;
    let file = std::process::Command::new("node").args(["-e", script]).output().unwrap().stdout;
    let opened = Credentials::decrypt(&file, "box-me-gemini-cli").unwrap();
    assert_eq!(opened.api_key.as_deref(), Some("key"));
    assert_eq!(serde_json::from_slice::<Value>(&opened.login.unwrap()).unwrap()["refresh_token"], "r");
    assert_eq!(Credentials::decrypt(&file, "other-me-gemini-cli"), None);
}
