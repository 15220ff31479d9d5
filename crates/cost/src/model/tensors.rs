//! The parameter tensors that a shape implies.

use super::Shape;

/// One parameter of a [`Model`](super::Model).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    name: String,
    shape: Vec<u64>,
    pub(crate) split: Split,
    pub(crate) is_expert: bool,
}

/// How tensor parallelism divides a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    Whole,
    Rows,
    Columns,
    /// By rows, but no finer than one key-value head.
    KeyRows,
}

impl Tensor {
    /// Such as `self_attn.q_proj.weight`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its dims.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The product of its dims.
    pub fn params(&self) -> u64 {
        self.shape.iter().product()
    }

    /// As [`params`](Self::params), but safe before the model's limit is checked.
    pub(super) fn size(&self) -> f64 {
        self.shape.iter().map(|&dim| dim as f64).product()
    }
}

/// What tells one family's layers from another's, sizes aside. The default is Llama.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Blocks {
    pub style: Style,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub norms: Norms,
    pub qk_norm: QkNorm,
    /// The rows of a learned position table, or 0.
    pub positions: u32,
}

/// The family whose tensor names and fused projections a model has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Style {
    #[default]
    Llama,
    Phi3,
    Starcoder2,
    Gpt2,
    GptNeox,
}

/// Where the norms stand around attention and the MLP.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Norms {
    #[default]
    Before,
    After,
    Both,
}

/// What the norms of queries and keys span.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum QkNorm {
    #[default]
    None,
    EachHead,
    AllHeads,
}

#[derive(Debug, PartialEq)]
pub(super) struct Tensors {
    pub input: Vec<Tensor>,
    pub layer: Vec<Tensor>,
    /// The last norm, then the output projection, even a tied one.
    pub output: Vec<Tensor>,
}

impl Tensors {
    pub fn of(shape: &Shape) -> Self {
        let list = || TensorList { tensors: Vec::new(), shape, hidden: shape.hidden.into() };
        let hidden = shape.hidden.into();
        let embedding = [shape.vocab.into(), hidden];

        let mut input = list();
        input.push("embed_tokens.weight", &embedding, Split::Rows);
        if shape.blocks.positions > 0 {
            input.push("wpe.weight", &[shape.blocks.positions.into(), hidden], Split::Whole);
        }

        let mut layer = list();
        layer.attention();
        layer.mlp();
        layer.norms();

        let mut output = list();
        output.norm("norm", hidden);
        output.push("lm_head.weight", &embedding, Split::Rows);
        Self { input: input.tensors, layer: layer.tensors, output: output.tensors }
    }
}

struct TensorList<'a> {
    tensors: Vec<Tensor>,
    shape: &'a Shape,
    hidden: u64,
}

impl TensorList<'_> {
    fn push(&mut self, name: impl Into<String>, shape: &[u64], split: Split) {
        let is_expert = shape.len() == 3;
        self.tensors.push(Tensor { name: name.into(), shape: shape.to_vec(), split, is_expert });
    }

    fn linear(&mut self, name: &str, [outputs, inputs]: [u64; 2], split: Split, bias: bool) {
        let weight = format!("{name}.weight");
        match (self.shape.blocks.style, split) {
            // GPT-2 stores its matrices transposed.
            (Style::Gpt2, Split::Columns) => self.push(weight, &[inputs, outputs], Split::Rows),
            (Style::Gpt2, _) => self.push(weight, &[inputs, outputs], Split::Columns),
            _ => self.push(weight, &[outputs, inputs], split),
        }
        if bias {
            let split = if split == Split::Columns { Split::Whole } else { split };
            self.push(format!("{name}.bias"), &[outputs], split);
        }
    }

    fn norm(&mut self, name: &str, width: u64) {
        self.push(format!("{name}.weight"), &[width], Split::Whole);
        if matches!(self.shape.blocks.style, Style::Starcoder2 | Style::Gpt2 | Style::GptNeox) {
            self.push(format!("{name}.bias"), &[width], Split::Whole);
        }
    }

    fn attention(&mut self) {
        let Blocks { style, qkv_bias, out_bias, qk_norm, .. } = self.shape.blocks;
        let hidden = self.hidden;
        let head = u64::from(self.shape.head_dim);
        let query = u64::from(self.shape.heads) * head;
        let key = u64::from(self.shape.kv_heads) * head;
        let (fused, out) = match style {
            Style::Gpt2 => (Some("attn.c_attn"), "attn.c_proj"),
            Style::GptNeox => (Some("attention.query_key_value"), "attention.dense"),
            Style::Phi3 => (Some("self_attn.qkv_proj"), "self_attn.o_proj"),
            Style::Llama | Style::Starcoder2 => (None, "self_attn.o_proj"),
        };
        if let Some(name) = fused {
            self.linear(name, [query + 2 * key, hidden], Split::Rows, qkv_bias);
        } else {
            self.linear("self_attn.q_proj", [query, hidden], Split::Rows, qkv_bias);
            self.linear("self_attn.k_proj", [key, hidden], Split::KeyRows, qkv_bias);
            self.linear("self_attn.v_proj", [key, hidden], Split::KeyRows, qkv_bias);
        }
        self.linear(out, [hidden, query], Split::Columns, out_bias);
        if qk_norm != QkNorm::None {
            let each = qk_norm == QkNorm::EachHead;
            self.norm("self_attn.q_norm", if each { head } else { query });
            self.norm("self_attn.k_norm", if each { head } else { key });
        }
    }

    fn mlp(&mut self) {
        let hidden = self.hidden;
        let ffn = u64::from(self.shape.ffn);
        let Some(experts) = self.shape.experts else { return self.dense_mlp("mlp", ffn) };
        let count = experts.count.into();
        let inputs = if self.shape.gated_mlp { 2 } else { 1 };
        self.push("mlp.gate.weight", &[count, hidden], Split::Whole);
        self.push("mlp.experts.gate_up_proj", &[count, inputs * ffn, hidden], Split::Rows);
        self.push("mlp.experts.down_proj", &[count, hidden, ffn], Split::Columns);
        if experts.shared_ffn > 0 {
            self.dense_mlp("mlp.shared_expert", experts.shared_ffn.into());
            self.push("mlp.shared_expert_gate.weight", &[1, hidden], Split::Whole);
        }
    }

    fn dense_mlp(&mut self, prefix: &str, ffn: u64) {
        let Blocks { style, mlp_bias, .. } = self.shape.blocks;
        let (ups, width, down): (&[&str], _, _) = match style {
            Style::Gpt2 | Style::Starcoder2 => (&["c_fc"], ffn, "c_proj"),
            Style::GptNeox => (&["dense_h_to_4h"], ffn, "dense_4h_to_h"),
            Style::Phi3 => (&["gate_up_proj"], 2 * ffn, "down_proj"),
            Style::Llama if self.shape.gated_mlp => (&["gate_proj", "up_proj"], ffn, "down_proj"),
            Style::Llama => (&["up_proj"], ffn, "down_proj"),
        };
        for up in ups {
            self.linear(&format!("{prefix}.{up}"), [width, self.hidden], Split::Rows, mlp_bias);
        }
        self.linear(&format!("{prefix}.{down}"), [self.hidden, ffn], Split::Columns, mlp_bias);
    }

    fn norms(&mut self) {
        let places: &[&str] = match (self.shape.blocks.style, self.shape.blocks.norms) {
            (Style::Gpt2, _) => {
                self.norm("ln_1", self.hidden);
                self.norm("ln_2", self.hidden);
                return;
            }
            (_, Norms::Before) => &["input", "post_attention"],
            (_, Norms::After) => &["post_attention", "post_feedforward"],
            (_, Norms::Both) => &["input", "post_attention", "pre_feedforward", "post_feedforward"],
        };
        for place in places {
            self.norm(&format!("{place}_layernorm"), self.hidden);
        }
    }
}
