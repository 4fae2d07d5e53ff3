//! The settings for how long a sandbox keeps its checkpoints.

use belay_base::error::Result;
use belay_store::Json;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::log::{Event, LogKind};
use crate::rows::Rows;
use crate::sql;

/// How long checkpoints are kept. A checkpoint's age counts only the UTC days on which its sandbox has a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    /// Every checkpoint is kept for this many hours.
    pub all_hours: u32,
    /// The last checkpoint of each hour is kept for this many days.
    pub hourly_days: u32,
    /// The last checkpoint of each day is kept for this many days.
    pub daily_days: u32,
    /// This many of the newest checkpoints are kept, however old they are.
    pub last: u32,
    /// Guards, and the checkpoints around destructive commands, are kept for this many days.
    pub guard_days: u32,
    /// The checkpoints around the steps of a run that is neither accepted nor rejected are kept for this many days.
    pub run_days: u32,
}

impl Default for Retention {
    fn default() -> Self {
        Self { all_hours: 24, hourly_days: 7, daily_days: 30, last: 100, guard_days: 30, run_days: 7 }
    }
}

/// Whether any sandbox has taken more checkpoints than its retention always keeps.
pub fn may_have_expired(db: &Connection) -> Result<bool> {
    sql::exists(
        db,
        "SELECT 1 FROM sandboxes WHERE next_number > coalesce(retention ->> 'last', ?)",
        [Retention::default().last],
    )
}

impl Rows<'_> {
    pub fn retention(&self) -> Result<Retention> {
        Ok(self.column::<Option<Json<Retention>>>("retention")?.map(|Json(own)| own).unwrap_or_default())
    }

    /// Sets the retention rules. No checkpoint is removed until the next thinning.
    pub fn set_retention(&self, retention: Retention, actor: &str) -> Result<()> {
        self.set_column("retention", Json(retention))?;
        self.log(Event::new(LogKind::Retention, actor, json!(retention)))
    }
}
