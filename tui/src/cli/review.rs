//! `belay review`.

use belay_agents::runs::find_run;
use belay_base::error::{Error, ErrorKind, Result};
use belay_history::sandbox::Sandbox;
use belay_review::findings::FindingStatus;
use belay_review::review::ReviewOptions;
use belay_review::test_command::Health;
use belay_view::findings;
use belay_view::words::count;

use super::args::Review;
use super::{Session, bisect, time};

/// How many pieces of evidence are printed for each finding. The JSON output is not cut to this number.
const SHOWN_EVIDENCE: usize = 6;

pub(super) fn run(session: &Session, args: &Review) -> Result<()> {
    let (console, palette) = (&session.console, &session.console.palette);
    let sandboxes = match (&args.name, &args.run) {
        (_, Some(run)) => vec![find_run(&session.engine, run)?.0],
        (Some(name), _) => vec![session.open(name)?],
        _ if !args.transcript.is_empty() => Vec::new(),
        _ if args.check.is_some() => vec![session.open(".")?],
        _ => session.open(".").map(|here| vec![here]).or_else(|_| session.engine.sandboxes())?,
    };
    if args.check.is_some() && sandboxes.is_empty() {
        return Err(Error::new(ErrorKind::Usage, "a transcript has no checkpoints to run a check in")
            .with_hint("name a sandbox, or leave --check out"));
    }
    let with_check = |sandbox: Sandbox| {
        let check = args
            .check
            .as_ref()
            .map(|line| args.checking.check(&sandbox, &["sh".into(), "-c".into(), line.clone()]));
        Ok((sandbox, check.transpose()?))
    };
    let options = ReviewOptions {
        sandboxes: sandboxes.into_iter().map(with_check).collect::<Result<_>>()?,
        transcripts: args.transcript.clone(),
        judge: args.judge.clone(),
        run: args.run.clone(),
        since: time(args.since.as_deref())?,
    };
    let review =
        belay_review::review::review(&session.engine, &options, &|probe| bisect::tell(session, probe))?;
    if let Some(last) =
        review.checks.last().filter(|_| review.checks.iter().all(|probe| probe.result != Health::Good))
    {
        console.warn(&format!(
            "the check passed nowhere, so it can name no step: {}",
            last.output.lines().last().unwrap_or("it printed nothing")
        ));
    }
    console.result(&review, || {
        for finding in &review.findings {
            console.line(findings::heading(finding, palette));
            let shown = finding.evidence.iter().take(if finding.status == FindingStatus::Resolved {
                1
            } else {
                SHOWN_EVIDENCE
            });
            shown.for_each(|evidence| console.line(findings::evidence(evidence, palette)));
        }
        let open = review.findings.iter().filter(|finding| finding.status != FindingStatus::Resolved).count();
        console.say(format!("{} in {}", count(open, "open finding"), count(review.runs, "run")));
        if args.check.is_none() && review.runs > 0 && !options.sandboxes.is_empty() {
            console.aside("`--check CMD` also runs a check at each run's start and end");
        }
    });
    Ok(())
}
