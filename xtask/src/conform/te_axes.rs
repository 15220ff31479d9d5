//! TransformerEngine's map from logical axes to mesh axes.

use std::collections::BTreeMap;

use anyhow::Result;
use meshplan::{AxisMap, Mesh, MeshResource};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    inputs, judge,
    logical_axes::{as_jax, spec_as_jax},
};

#[derive(Deserialize)]
struct Case {
    mesh: Option<NamedShape>,
    manual_axes: Vec<String>,
    resource: Option<BTreeMap<String, String>>,
    names: Vec<Option<String>>,
}

#[derive(Deserialize)]
struct NamedShape {
    names: Vec<String>,
    shape: Vec<u32>,
}

pub fn check(case: &Value) -> Result<()> {
    judge(case, answer(inputs(case)?))
}

fn answer(case: Case) -> Result<Value> {
    let mesh =
        case.mesh.map(|mesh| Mesh::new(mesh.names.into_iter().zip(mesh.shape))).transpose()?;
    let mut builder = AxisMap::builder().mesh(mesh.as_ref()).manual(case.manual_axes);
    if let Some(given) = case.resource {
        let mut resource = MeshResource::new();
        for (kind, axis) in given {
            resource = match kind.as_str() {
                "dp" => resource.data(axis),
                "fsdp" => resource.fsdp(axis),
                "tp" => resource.tensor(axis),
                "tpsp" => resource.sequence(axis),
                "cp" => resource.context(axis),
                // The pipeline and expert resources have no logical axis.
                _ => resource,
            };
        }
        builder = builder.resource(resource);
    }
    let map = builder.build()?;
    let names = || case.names.iter().map(Option::as_deref);
    let entries = map
        .entries()
        .map(|(logical, axes)| (logical.to_owned(), as_jax(axes.iter().map(String::as_str))));
    Ok(json!({
        "map": entries.collect::<Map<_, _>>(),
        "spec": spec_as_jax(&map.spec(names())?),
        "constraint": map.constraint(names())?.as_ref().map(spec_as_jax),
    }))
}
