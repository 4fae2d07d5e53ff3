//! A sandbox's whole history, read in one transaction.

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;

use crate::checkpoints::Checkpoint;
use crate::moves::Rewind;
use crate::rows::Rows;
use crate::runs::Run;
use crate::steps::Step;

/// A sandbox's whole history, each part oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    pub checkpoints: Vec<Checkpoint>,
    pub steps: Vec<Step>,
    pub rewinds: Vec<Rewind>,
    pub runs: Vec<Run>,
}

impl Timeline {
    pub fn checkpoint(&self, number: CheckpointNumber) -> Option<&Checkpoint> {
        let index = self.checkpoints.binary_search_by_key(&number, |checkpoint| checkpoint.id.number());
        Some(&self.checkpoints[index.ok()?])
    }

    pub fn head(&self) -> CheckpointNumber {
        self.checkpoints
            .iter()
            .rfind(|checkpoint| checkpoint.head)
            .map_or(CheckpointNumber::FIRST, |head| head.id.number())
    }

    /// Checkpoint `number`, then its parent, and so on.
    pub fn ancestry(&self, number: CheckpointNumber) -> impl Iterator<Item = CheckpointNumber> {
        std::iter::successors(Some(number), |&number| {
            Some(self.checkpoint(number)?.parent.as_ref()?.number())
        })
    }

    /// The commands whose changes first appear in one of these checkpoints.
    /// Skips a command that only launched an agent or a shell.
    pub fn steps_into(&self, numbers: &[CheckpointNumber]) -> Vec<&Step> {
        let is_into = |step: &&Step| {
            numbers.iter().filter_map(|&number| self.checkpoint(number)).any(|checkpoint| {
                let number = checkpoint.id.number();
                match step.after {
                    Some(after) => {
                        step.before < number
                            && number <= after
                            && self.ancestry(after).any(|own| own == number)
                    }
                    None => checkpoint.parent.as_ref().is_some_and(|parent| parent.number() == step.before),
                }
            })
        };
        let has_parts =
            |whole: &Step| self.steps.iter().any(|part| part.session.is_some() && part.is_part_of(whole));
        self.steps.iter().filter(is_into).filter(|step| !has_parts(step)).collect()
    }
}

impl Rows<'_> {
    pub fn timeline(&self) -> Result<Timeline> {
        Ok(Timeline {
            checkpoints: self.checkpoints_from(CheckpointNumber::FIRST)?,
            steps: self.steps_since(CheckpointNumber::FIRST)?,
            rewinds: self.rewinds()?,
            runs: self.runs()?,
        })
    }
}
