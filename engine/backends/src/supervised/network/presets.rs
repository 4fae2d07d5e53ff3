//! Presets such as `@apt`: the hosts that a package manager uses, as reported by the package manager itself.
//!
//! The package manager is asked in the image as it was built. It is never asked in the live machine, whose programs
//! could otherwise choose their own hosts. If the image lacks the tool, it may be installed later, so the host's copy
//! of the tool is asked for its defaults.

use std::collections::BTreeSet;
use std::str::FromStr;

use belay_base::error::{Error, ErrorKind, Result};
use belay_history::sandbox::Engine;
use belay_net::policy::{Policy, Rule};
use belay_net::target::Target;
use ureq::http::Uri;

use crate::program::{Runner, ask_host};

/// A preset, whose script prints the URLs that its tool uses. Given an argument, the script prints only the URLs that
/// the tool uses when nothing is configured.
#[derive(Clone, Copy)]
pub(crate) struct Preset {
    name: &'static str,
    package: &'static str,
    script: &'static str,
}

const PRESETS: [Preset; 4] = [
    Preset { name: "@apt", package: "apt", script: include_str!("presets/apt.sh") },
    Preset { name: "@pip", package: "python3-pip", script: include_str!("presets/pip.sh") },
    Preset { name: "@npm", package: "npm", script: include_str!("presets/npm.sh") },
    Preset { name: "@cargo", package: "cargo", script: include_str!("presets/cargo.sh") },
];

/// The parsed argument of `--allow`: a target or a preset.
pub(crate) struct Wanted(Kind);

enum Kind {
    Target(Target),
    Preset(Preset),
}

impl FromStr for Wanted {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if !text.starts_with('@') {
            return text.parse().map(|target| Self(Kind::Target(target)));
        }
        let found = PRESETS.into_iter().find(|preset| preset.name.eq_ignore_ascii_case(text));
        found.map(|preset| Self(Kind::Preset(preset))).ok_or_else(|| {
            let known = PRESETS.map(|preset| preset.name).join(", ");
            Error::usage(format!("there is no preset {text:?}")).with_hint(format!("there are {known}"))
        })
    }
}

impl Wanted {
    pub(crate) fn rules(
        self,
        engine: &Engine,
        runner: &dyn Runner,
        policy: &Policy,
        allowed: bool,
    ) -> Result<Vec<Rule>> {
        let preset = match self.0 {
            Kind::Target(target) => return Ok(vec![Rule { target, allowed, preset: None }]),
            Kind::Preset(preset) => preset,
        };
        let earlier = policy.rules().iter().filter(|rule| rule.preset.as_deref() == Some(preset.name));
        let mut targets: Vec<Target> = earlier.map(|rule| rule.target.clone()).collect();
        if allowed || targets.is_empty() {
            targets = preset.targets(engine, runner)?;
        }
        Ok(targets
            .into_iter()
            .map(|target| Rule { target, allowed, preset: Some(preset.name.to_owned()) })
            .collect())
    }
}

impl Preset {
    fn targets(self, engine: &Engine, runner: &dyn Runner) -> Result<Vec<Target>> {
        engine.reporter.step(&format!("reading the hosts of {}", self.name), 0, None)?;
        let mut targets = targets_in(&runner.ask_untouched(engine, self.script)?);
        if targets.is_empty() {
            targets = targets_in(&ask_host(engine, self.script, &["defaults"]));
        }
        if targets.is_empty() {
            let Self { name, package, .. } = self;
            let message = format!("{name} has no hosts: the image has no {} to ask", &name[1..]);
            return Err(Error::new(ErrorKind::MissingTool, message).with_hint(format!(
                "use an image that has it, as with `belay sandbox create --package {package}`, or allow the hosts by name"
            )));
        }
        Ok(targets)
    }
}

/// Extracts a target from each URL in `printed`. A plain HTTP URL without a port also gives port 443, because the
/// server may redirect to HTTPS.
fn targets_in(printed: &str) -> Vec<Target> {
    let words = printed.split(|c: char| c.is_whitespace() || "'\"".contains(c));
    let mut found = BTreeSet::new();
    for url in words.filter_map(|word| word.get(word.find("http")?..)) {
        // `*.` stands for all subdomains here. Remove it before parsing, since a URL's host cannot contain it.
        let Ok(uri) = url.replacen("://*.", "://", 1).parse::<Uri>() else { continue };
        let ports = match (uri.scheme_str(), uri.port_u16()) {
            (Some("http" | "https"), Some(port)) => vec![port],
            (Some("http"), None) => vec![80, 443],
            (Some("https"), None) => vec![443],
            _ => continue,
        };
        let wildcard = if url.contains("://*.") { "*." } else { "" };
        let host = uri.host().filter(|host| !host.eq_ignore_ascii_case("public"));
        found.extend(
            host.iter().flat_map(|host| ports.iter().map(move |port| format!("{wildcard}{host}:{port}"))),
        );
    }
    found.iter().filter_map(|text| text.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_and_ports_are_taken_from_urls_without_their_credentials() {
        let printed = "'http://a.test/x/InRelease' a_InRelease 0\nindex = \"sparse+https://me:secret@B.test:8443/i/\"\n\
            https://*.c.test/ file:///srv httpd https://public/";
        let found: Vec<String> = targets_in(printed).iter().map(Target::to_string).collect();
        assert_eq!(found, ["*.c.test:443", "b.test:8443", "a.test:443", "a.test:80"]);
    }
}
