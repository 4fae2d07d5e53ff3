//! REF: the ways to name a checkpoint.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use crate::sandbox::Sandbox;
use crate::view::Moment;

impl Sandbox {
    /// Finds a checkpoint by id, number, label, `@`, `@~N` or a time in `zone`, tried in that order.
    pub fn resolve(&self, text: &str, zone: &TimeZone) -> Result<Checkpoint> {
        let digits = text.strip_prefix(&format!("{}-ckpt-", self.name)).unwrap_or(text);
        if let Some(number) = parse_number(digits).map(CheckpointNumber)
            && let Some(found) = self.read(|rows| rows.checkpoint(number))?
        {
            return Ok(found);
        }
        // A label is stored with its credentials masked.
        for label in [text, &belay_base::masking::mask(text)] {
            if let Some(found) = self.read(|rows| rows.labelled(label))? {
                return Ok(found);
            }
        }
        let steps = match text {
            "@" => Some(0),
            "@~" => Some(1),
            _ => text.strip_prefix("@~").and_then(parse_number),
        };
        let found = match (steps, parse_time(text, Timestamp::now(), zone)) {
            (Some(steps), _) => self.lineage(self.head_number()?).nth(steps as usize).transpose()?,
            (None, Some(time)) => {
                let first = zone
                    .to_datetime(self.checkpoint_at(CheckpointNumber::FIRST)?.created_at)
                    .strftime("%F %T");
                let too_early = || {
                    Error::new(
                        ErrorKind::UnknownRef,
                        format!("{text:?} is before {}'s history, which begins at {first}", self.name),
                    )
                    .with_hint("give a later time, or 0 for its first checkpoint")
                };
                Some(self.checkpoint_at(self.read(|rows| rows.head_at(time))?.ok_or_else(too_early)?)?)
            }
            (None, None) => None,
        };
        found.ok_or_else(|| self.unknown_ref(text))
    }

    /// Like [`resolve`](Self::resolve), but also accepts `now`.
    pub fn resolve_moment(&self, text: &str, zone: &TimeZone) -> Result<Moment> {
        match self.resolve(text, zone) {
            Err(error) if text == "now" && error.kind() == ErrorKind::UnknownRef => Ok(Moment::Now),
            found => Ok(Moment::Checkpoint(found?.id.number())),
        }
    }

    /// The newest manual checkpoint among head and its ancestors, or checkpoint 0 if there is none.
    pub fn default_target(&self) -> Result<Checkpoint> {
        let mut lineage = self.lineage(self.head_number()?);
        let found =
            lineage.find(|step| step.as_ref().map_or(true, |checkpoint| checkpoint.cause == Cause::Manual));
        found.unwrap_or_else(|| self.checkpoint_at(CheckpointNumber::FIRST))
    }

    /// A checkpoint, then its ancestors.
    fn lineage(&self, number: CheckpointNumber) -> impl Iterator<Item = Result<Checkpoint>> {
        let mut next = Some(number);
        std::iter::from_fn(move || {
            let checkpoint = self.checkpoint_at(next?);
            next = checkpoint
                .as_ref()
                .ok()
                .and_then(|checkpoint| checkpoint.parent.as_ref())
                .map(|parent| parent.number());
            Some(checkpoint)
        })
    }
}

fn parse_number(text: &str) -> Option<u64> {
    text.parse::<i64>()
        .ok()
        .filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
        .map(|number| number as u64)
}

pub fn parse_time(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let text = text.trim();
    let local = |time: civil::DateTime| zone.to_timestamp(time).ok();
    if text.ends_with("ago") {
        return Some(
            now.to_zoned_datetime(zone.clone())
                .checked_add(text.parse::<jiff::Span>().ok()?)
                .ok()?
                .timestamp(),
        );
    }
    // Require a separator. Otherwise the compact forms of ISO 8601 would read an unknown checkpoint number as a time.
    if !text.contains([':', '-']) {
        return None;
    }
    text.parse().ok().or_else(|| local(text.parse().ok()?)).or_else(|| {
        // A time of day without a date means its most recent occurrence, today or yesterday.
        let time: civil::Time = format!("{text:0>5}").parse().ok()?;
        let today = zone.to_datetime(now).date();
        local(today.to_datetime(time))
            .filter(|found| *found <= now)
            .or_else(|| local(today.yesterday().ok()?.to_datetime(time)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_the_local_zone() {
        let now = "2026-12-25T12:00:00Z".parse().unwrap();
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let read = |text| parse_time(text, now, &zone).map(|time| time.to_string());
        for (text, expected) in [
            ("10m ago", "2026-12-25T11:50:00Z"),
            ("2 days ago", "2026-12-23T12:00:00Z"),
            ("9:03", "2026-12-25T07:03:00Z"),
            ("14:03", "2026-12-24T12:03:00Z"),
            ("2026-12-25 13:03", "2026-12-25T11:03:00Z"),
            ("2026-12-25T13:03:00-01:00", "2026-12-25T14:03:00Z"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        for text in ["12", "1403", "ago", "25:00", "before-migration"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
