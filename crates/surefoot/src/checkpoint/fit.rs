//! Fits saved options to the groups of the optimizer that loads them.
//!
//! Fronts spell one run in different ways: groups come in another order, are split more finely, or
//! reach AdamW through Muon. So groups are never compared, only what each parameter gets.

use serde_json::Value;
use surefoot_kernels::{Result, error};

use super::contents::{SavedGroup, SavedOptimizer};
use crate::Algorithm;
use crate::precision::Precision;

/// AdamW's options, and what Muon calls them for the tensors that it hands to AdamW.
const ADAMW_IN_MUON: [(&str, &str); 7] = [
    ("lr", "adamw_lr"),
    ("betas", "adamw_betas"),
    ("eps", "adamw_eps"),
    ("weight_decay", "weight_decay"),
    ("cautious_weight_decay", "cautious_weight_decay"),
    ("average", "average"),
    ("maximize", "maximize"),
];
/// The options that a schedule multiplies.
const RATES: [&str; 2] = ["lr", "adamw_lr"];

/// Which of a group's rates a front wants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rates {
    /// Before `lr_scale`, for an optimizer that has no schedule.
    AsSet,
    /// Before `lr_scale` and any schedule, for an optimizer that applies its own.
    Unscheduled,
    /// Those of the next step, for a front whose schedulers overwrite the rate.
    Next,
    /// What such a scheduler multiplies.
    Base,
}

/// One group of the optimizer that is loading.
pub struct OwnGroup<'a> {
    /// Its options now.
    pub algorithm: &'a Algorithm,
    /// Its parameters. Those that the checkpoint does not know have no say.
    pub names: &'a [&'a str],
    /// Whether, if it has none that the checkpoint knows, it is the group of all other parameters.
    pub is_open: bool,
}

/// A parameter that the checkpoint knows. One without a name stands for all others.
struct Member<'a> {
    name: Option<&'a str>,
    group: &'a SavedGroup,
}

impl Member<'_> {
    fn refuse(&self, why: String) -> crate::Error {
        match self.name {
            Some(name) => error!(Mismatch, "{why}").in_parameter(name),
            None => error!(Mismatch, "the optimizer does not fit: {why}"),
        }
    }
}

impl SavedOptimizer<'_> {
    fn members<'a>(&'a self, names: &[&'a str], is_open: bool) -> Vec<Member<'a>> {
        let known = |&name| Some(Member { name: Some(name), group: self.group_of(name)? });
        let mut members: Vec<_> = names.iter().filter_map(known).collect();
        if members.is_empty() && is_open {
            members.extend(self.open_group().map(|group| Member { name: None, group }));
        }
        members
    }

    /// The options under which each of a group's parameters gets what it got when it was saved.
    /// `None` if the checkpoint says nothing of them, or for [`Rates::Base`] of any schedule.
    pub fn options(&self, own: &OwnGroup<'_>, rates: Rates) -> Result<Option<Algorithm>> {
        let members = self.members(own.names, own.is_open);
        let is_scheduled = self.contents.schedule_factor.is_some()
            || members.iter().any(|member| member.group.unscheduled.is_some());
        if members.is_empty() || (rates == Rates::Base && !is_scheduled) {
            return Ok(None);
        }
        let saved = members.iter().map(|member| {
            let SavedGroup { algorithm, unscheduled, .. } = member.group;
            let algorithm = match rates {
                Rates::AsSet | Rates::Next => algorithm,
                Rates::Unscheduled | Rates::Base => unscheduled.as_ref().unwrap_or(algorithm),
            };
            let shape = member.name.and_then(|name| self.shape(name));
            (member, algorithm, shape, Applied::new(algorithm, shape))
        });
        let saved: Vec<_> = saved.collect();
        for (member, _, shape, theirs) in &saved {
            let (ours, theirs) = (Applied::new(own.algorithm, *shape).name, theirs.name);
            if ours != theirs {
                return Err(
                    member.refuse(format!("it uses {ours}, but {theirs} in the checkpoint"))
                );
            }
        }

        // Saved options of the same form are taken whole. AdamW's part of Muon may come from others.
        let form = |algorithm| Applied::new(algorithm, None).name;
        let name = own.algorithm.name();
        let alike =
            saved.iter().filter(|it| it.1.name() == name && form(it.1) == form(own.algorithm));
        let whole = alike.min_by_key(|(.., applied)| applied.name != name);
        let mut options = whole.map_or(own.algorithm, |(_, algorithm, ..)| algorithm).options();
        if let Some((.., adamw)) = saved.iter().find(|(.., applied)| applied.name == "adamw") {
            for (plain, in_muon) in ADAMW_IN_MUON {
                options[if name == "adamw" { plain } else { in_muon }] =
                    adamw.options[plain].clone();
            }
        }
        let fitted = Algorithm::from_options(name, options)?;
        for (member, _, shape, theirs) in &saved {
            if let Some(difference) = Applied::new(&fitted, *shape).difference(theirs) {
                return Err(member.refuse(format!("{difference}, so it needs another group")));
            }
        }

        let scale = self.contents.lr_scale;
        match rates {
            Rates::AsSet | Rates::Unscheduled => Ok(fitted),
            Rates::Next => scaled(&fitted, scale * self.contents.schedule_factor.unwrap_or(1.0)),
            Rates::Base => scaled(&fitted, scale),
        }
        .map(Some)
    }

    /// The one precision that gives these parameters what they got. The rest is as in [`OwnGroup`].
    pub fn precision(&self, names: &[&str], is_open: bool) -> Result<Option<Precision>> {
        let members = self.members(names, is_open);
        let may_round = |member: &Member<'_>| {
            let weight = member.name.and_then(|name| self.contents.weights.get(name));
            weight.is_none_or(|weight| weight.dtype.bitsize() == 16)
        };
        let Some(first) = members.iter().min_by_key(|member| !may_round(member)) else {
            return Ok(None);
        };
        let shared = first.group.precision;
        for member in &members {
            let Precision { rounding, state_dtype, seed } = member.group.precision;
            let option = match () {
                () if rounding != shared.rounding && may_round(member) => "rounding",
                () if state_dtype != shared.state_dtype => "state dtype",
                () if seed != shared.seed => "seed",
                () => continue,
            };
            return Err(member.refuse(format!(
                "it has another {option} than {:?} in the checkpoint, but here they share one",
                first.name.unwrap_or_default()
            )));
        }
        Ok(Some(shared))
    }

    /// A weight's shape. Where that matters, which is under Muon and AdamW, the first slot has it too.
    fn shape(&self, name: &str) -> Option<&[usize]> {
        let of_slot = || self.slot(name, self.contents.parameters.get(name)?.slots.first()?).ok();
        let known = self.contents.weights.get(name).map(|weight| &weight.shape[..]);
        known.or_else(|| Some(of_slot()?.1))
    }
}

/// The algorithm that updates a tensor in the end, with the options that reach it.
struct Applied {
    name: &'static str,
    options: Value,
}

impl Applied {
    /// A tensor of unknown shape is taken for a matrix.
    fn new(algorithm: &Algorithm, shape: Option<&[usize]>) -> Self {
        let (name, mut options) = (algorithm.name(), algorithm.options());
        if options.get("use_muon").is_none() {
            return Self { name, options };
        }
        if let Ok(adamw) = algorithm.applied_to(shape.unwrap_or(&[1; 64]), false)
            && adamw.name() != name
        {
            return Self { name: adamw.name(), options: adamw.options() };
        }
        for (_, in_muon) in ADAMW_IN_MUON.into_iter().filter(|(plain, in_muon)| plain != in_muon) {
            options[in_muon].take();
        }
        Self { name, options }
    }

    /// How what a parameter would get differs from what it got.
    fn difference(&self, saved: &Self) -> Option<String> {
        let mut options = saved.options.as_object().into_iter().flatten();
        let (option, theirs) = options.find(|(option, value)| self.options[option] != **value)?;
        let ours = &self.options[option];
        Some(format!("its {option} is {theirs} in the checkpoint, but its group's would be {ours}"))
    }
}

fn scaled(algorithm: &Algorithm, factor: f64) -> Result<Algorithm> {
    let mut options = algorithm.options();
    for name in RATES {
        if let Some(rate) = options[name].as_f64() {
            options[name] = (rate * factor).into();
        }
    }
    Algorithm::from_options(algorithm.name(), options)
}
