//! A checkpoint taken apart and put together by `docs/checkpoints.md`, without Surefoot's own code.

use serde_json::{Map, Value, json};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

#[derive(Clone)]
pub struct File {
    pub manifest: Value,
    /// By name, without the checksum.
    pub tensors: Vec<Entry>,
}

impl File {
    pub fn parse(bytes: &[u8]) -> Self {
        let (_, header) = safetensors::SafeTensors::read_metadata(bytes).unwrap();
        let manifest = serde_json::from_str(&header.metadata().as_ref().unwrap()["surefoot"]);
        let views = safetensors::SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
        let entries = views.map(|(name, view)| Entry {
            name,
            dtype: view.dtype().to_string(),
            shape: view.shape().into(),
            data: view.data().into(),
        });
        let mut tensors: Vec<_> = entries.filter(|it| it.name != "surefoot/checksum").collect();
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Self { manifest: manifest.unwrap(), tensors }
    }

    /// The safetensors header, and the data up to the checksum.
    pub fn lay_out(&self) -> (Value, Vec<u8>) {
        let (mut header, mut all) = (Map::new(), Vec::new());
        let mut describe = |name: &str, dtype: &str, shape: &[usize], start: usize, len: usize| {
            let entry =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [start, start + len]});
            header.insert(name.into(), entry);
        };
        for Entry { name, dtype, shape, data } in &self.tensors {
            describe(name, dtype, shape, all.len(), data.len());
            all.extend(data);
        }
        describe("surefoot/checksum", "U8", &[8], all.len(), 8);
        header.insert("__metadata__".into(), json!({"surefoot": self.manifest.to_string()}));
        (header.into(), all)
    }
}

/// A whole file, with the length and the checksum that go with this header and data.
pub fn seal(header: &[u8], data: &[u8]) -> Vec<u8> {
    let mut file = [&(header.len() as u64).to_le_bytes(), header, data].concat();
    file.extend(xxhash_rust::xxh3::xxh3_64(&file).to_le_bytes());
    file
}
