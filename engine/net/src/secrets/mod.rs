//! Secrets that a sandbox can use without having them.
//!
//! The sandbox gets a [`placeholder`]. For the hosts that a [`Secret`] names, the [`relay`] ends TLS under the sandbox's
//! own [`authority`], and [`swap`]s the value into each request and out of each response.
//! An agent's secrets may be [`stored`] in files, and those of a [`login`] are renewed. [`ssh`] keys stay in their agent.

pub mod authority;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod login;
pub mod placeholder;
pub mod relay;
pub mod ssh;
pub mod stored;
pub mod swap;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use belay_base::error::{Error, Result};
use belay_base::path::host_path;
use serde::{Deserialize, Serialize};

use self::login::Field;
use self::stored::Document;
use crate::target::{Destination, HTTP_PORT, HTTPS_PORT, Hosts, Target};

/// A shorter value would also be found, and replaced, in ordinary responses.
const MIN_VALUE: usize = 8;
const MAX_VALUE: usize = 16 << 10;

/// All that is stored about a sandbox's secrets. It has no values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets {
    pub all: Vec<Secret>,
    /// The key of the [`authority::Authority`], in PEM. Only this sandbox and its forks trust it.
    pub authority_key: String,
    /// Whether the sandbox may use the user's SSH agent.
    #[serde(default)]
    pub ssh_agent: bool,
    /// The variables, and the [files](exposed_file), whose real credentials have entered the sandbox.
    #[serde(default)]
    pub exposed: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    /// For a secret in a file, the names of the file and of the field.
    pub variable: String,
    pub hosts: Vec<Target>,
    pub placeholder: String,
    /// The host's shell line that prints the value. Without it, the value comes from the host's variable.
    pub from: Option<String>,
    /// The agent whose sign-in it is part of. Without one, it is the user's own, and every program has its variable.
    pub agent: Option<String>,
    pub field: Option<Field>,
    /// Of the one value that an agent's key may have. Another value in its place may be for another provider.
    pub fingerprint: Option<String>,
}

/// `VAR@HOST[:PORT][,HOST]...`, as the user writes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub variable: String,
    pub hosts: Vec<Target>,
}

/// A secret's value. It is only ever in the memory of belay's processes on the host.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Value(String);

/// How [`Secrets::exposed`] lists a file of an agent's.
pub fn exposed_file(agent: &str, path: &Path) -> String {
    format!("{agent}/{}", path.file_name().unwrap_or_default().display())
}

impl Secrets {
    pub fn names(&self) -> Vec<String> {
        self.all
            .iter()
            .map(|own| own.variable.clone())
            .chain(self.ssh_agent.then(|| ssh::VARIABLE.to_owned()))
            .collect()
    }

    /// The secrets that every program has as variables.
    pub fn variables(&self) -> impl Iterator<Item = &Secret> {
        self.all.iter().filter(|own| own.agent.is_none())
    }

    pub fn in_file<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Secret> {
        self.all
            .iter()
            .filter(move |own| own.field.as_ref().is_some_and(|field| host_path(&field.file) == path))
    }

    /// Whether the user has let this file of an agent's in as it is, and has not gone back to placeholders since.
    pub fn shows_real(&self, agent: &str, path: &Path) -> bool {
        self.exposed.contains(&exposed_file(agent, path)) && self.in_file(path).next().is_none()
    }

    /// The text that the sandbox gets for `document`, the host's file at `path`.
    pub fn stand_in(&self, path: &Path, document: &Document) -> String {
        document.stand_in(|entry| {
            let mut own =
                self.in_file(path).filter(|own| own.field.iter().any(|field| field.pointer == entry.pointer));
            let own = own
                .find(|own| Value::new("", entry.text).is_ok_and(|value| own.may_have(&value)))
                .or_else(|| self.variables().find(|own| own.variable == entry.name))?;
            Some(placeholder::renewed(&own.placeholder, entry.text))
        })
    }
}

impl Secret {
    /// The fingerprint that `value` has as this secret's.
    pub fn fingerprint_of(&self, Value(value): &Value) -> String {
        let digest =
            ring::digest::digest(&ring::digest::SHA256, format!("{}{value}", self.placeholder).as_bytes());
        digest.as_ref()[..6].iter().fold(String::new(), |text, byte| format!("{text}{byte:02x}"))
    }

    pub fn may_have(&self, value: &Value) -> bool {
        self.fingerprint.as_ref().is_none_or(|own| *own == self.fingerprint_of(value))
    }

    pub fn is_usable_by(&self, agent: &str) -> bool {
        self.agent.as_ref().is_none_or(|own| own == agent)
    }

    /// A host without a port stands for its web ports, so that other protocols pass untouched.
    pub fn is_for(&self, Destination { host, port }: &Destination) -> bool {
        let has_port =
            |own: &Target| own.port.map_or([HTTP_PORT, HTTPS_PORT].contains(port), |own| own == *port);
        self.hosts.iter().any(|own| own.hosts.has(host) && has_port(own))
    }
}

impl FromStr for Wanted {
    type Err = Error;

    /// No error repeats the text, which may hold a value by mistake.
    fn from_str(text: &str) -> Result<Self> {
        let wrong = |what: &str| {
            Error::usage(what).with_hint("write VAR@HOST, and have the value in the variable VAR")
        };
        let is_name = |name: &str| {
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let (variable, hosts) = match text.split_once('@') {
            _ if text.contains('=') => {
                return Err(wrong("a secret's value is never an argument, where other users could read it"));
            }
            Some((variable, hosts)) if is_name(variable) => (variable.to_owned(), hosts),
            _ => return Err(wrong("a secret needs a variable's name and a host")),
        };
        let host = |text: &str| match text.trim().parse::<Target>() {
            Ok(target @ Target { hosts: Hosts::Name(_) | Hosts::Below(_), .. }) => Ok(target),
            Ok(target @ Target { hosts: Hosts::Range(range), .. })
                if range.prefix_len() == range.max_prefix_len() =>
            {
                Ok(target)
            }
            _ => Err(wrong("a secret's host is a name, *.domain or one address, with :PORT or without")),
        };
        Ok(Self { variable, hosts: hosts.split(',').map(host).collect::<Result<_>>()? })
    }
}

impl Value {
    pub fn is_long_enough(text: &str) -> bool {
        text.trim().len() >= MIN_VALUE
    }

    /// Takes the value of `variable` without the white space around it, such as a command's last line end.
    pub fn new(variable: &str, text: &str) -> Result<Self> {
        let text = text.trim();
        let problem = match text.len() {
            0 => "is empty".to_owned(),
            1..MIN_VALUE => {
                format!("has fewer than {MIN_VALUE} characters, so belay could not tell it from other text")
            }
            length if length > MAX_VALUE => "is too long for a header".to_owned(),
            _ if text.contains(char::is_control) => {
                "has several lines or a control character, so no header can hold it".to_owned()
            }
            _ => return Ok(Self(text.to_owned())),
        };
        Err(Error::usage(format!("the value of {variable} {problem}")))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("[a secret]")
    }
}

#[test]
fn a_secret_is_for_the_web_ports_of_its_own_hosts() {
    let Wanted { variable, hosts } = "KEY@API.test, *.b.test:8443,host.internal:81".parse().unwrap();
    let secret = Secret {
        variable,
        hosts,
        placeholder: String::new(),
        from: None,
        agent: None,
        field: None,
        fingerprint: None,
    };
    let is_for = |(host, port): (&str, u16)| {
        secret.is_for(&Destination { host: crate::target::Host::parse(host).unwrap(), port })
    };
    assert_eq!(
        [("api.test", 443), ("api.test", 80), ("a.b.test", 8443), ("127.0.0.1", 81)].map(is_for),
        [true; 4]
    );
    assert_eq!(
        [("api.test", 22), ("x.api.test", 443), ("a.b.test", 443), ("b.test", 8443)].map(is_for),
        [false; 4]
    );
    for text in [
        "KEY",
        "@a.test",
        "1@a.test",
        "KEY@",
        "KEY@public",
        "KEY@10.0.0.0/8",
        "KEY=hunter22@a.test",
        "sk-hunter22@a.test",
    ] {
        assert!(!text.parse::<Wanted>().unwrap_err().to_string().contains("hunter22"), "{text}");
    }
}
