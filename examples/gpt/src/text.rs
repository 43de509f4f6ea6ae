//! The text, and the windows of it that the model learns from and is judged on.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use surefoot::ops::Generator;

const SOURCES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sources.txt"));

/// Any bytes. The last tenth is held out.
pub struct Text {
    bytes: Vec<u8>,
    /// The bytes that the model reads at once, and one more for it to predict.
    window: usize,
}

impl Text {
    /// Reads a file, or without one takes Surefoot's own sources.
    pub fn load(path: Option<&Path>, context: usize) -> Result<Self> {
        let window = context + 1;
        let Some(path) = path else { return Ok(Self { bytes: SOURCES.into(), window }) };
        let bytes = fs::read(path).with_context(|| format!("cannot read the text {path:?}"))?;
        ensure!(
            bytes.len() >= 10 * window,
            "the text {path:?} is too short: it has {} bytes and needs {}, so that its last tenth \
             holds a window of {window} to validate on",
            bytes.len(),
            10 * window
        );
        Ok(Self { bytes, window })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn split(&self) -> (&[u8], &[u8]) {
        self.bytes.split_at(self.bytes.len() - self.bytes.len() / 10)
    }

    /// Windows from random places in the first nine tenths.
    pub fn training_windows(&self, count: usize, generator: &mut Generator) -> Vec<&[u8]> {
        let (training, _) = self.split();
        let places = (training.len() - self.window + 1) as u64;
        let draw = |_| &training[(generator.next_u64() % places) as usize..][..self.window];
        (0..count).map(draw).collect()
    }

    /// Windows that predict the last tenth, or an evenly spread selection if it takes over `most`.
    pub fn validation_windows(&self, most: usize) -> Vec<&[u8]> {
        let (_, held_out) = self.split();
        let windows = held_out.windows(self.window).step_by(self.window - 1);
        let spacing = windows.len().div_ceil(most);
        windows.step_by(spacing).collect()
    }
}

/// The bytes that the model reads, and the bytes that follow them, each laid end to end.
pub fn inputs_and_targets(windows: &[&[u8]]) -> (Vec<u8>, Vec<u8>) {
    windows
        .iter()
        .flat_map(|window| window.iter().copied().zip(window[1..].iter().copied()))
        .unzip()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn training_reaches_all_of_its_part_and_none_of_the_rest() {
        let text = Text { bytes: (0..100).collect(), window: 4 };
        let seen = text.training_windows(2000, &mut Generator::new(0)).concat();
        assert_eq!((seen.iter().min(), seen.iter().max()), (Some(&0), Some(&89)));

        let (inputs, targets) = inputs_and_targets(&text.validation_windows(3));
        assert_eq!((inputs, targets), ((90..99).collect(), (91..100).collect()));
        assert_eq!(text.validation_windows(2), [[90, 91, 92, 93], [96, 97, 98, 99]]);
    }
}
