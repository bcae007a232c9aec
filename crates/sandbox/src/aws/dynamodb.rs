//! A stand-in for DynamoDB that runs dynoxide and counts usage. Reads are never stale, and TTL never deletes.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Context;
use dynoxide::types::{item_size, write_capacity_units};
use dynoxide::{Database, DynoxideError, Item};
use http::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::endpoint::{Intent, JsonApi};
use super::wire::{ApiError, ApiResult, parse};
use super::{Access, arn, lock};

pub struct DynamoDb {
    database: Database,
    /// The key attributes of each table, by table name.
    keys: Mutex<HashMap<String, Vec<String>>>,
    usage: Mutex<Usage>,
}

/// The usage that DynamoDB would bill, including index writes and failed conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub reads: u64,
    pub read_units: f64,
    pub writes: u64,
    pub write_units: f64,
    pub failed_conditions: u64,
}

impl DynamoDb {
    pub(super) fn new() -> Self {
        let database = Database::memory().expect("could not open an in-memory database");
        Self { database, keys: Mutex::default(), usage: Mutex::default() }
    }

    /// Creates a table from the body of a CreateTable request, and returns its ARN.
    pub fn create_table(&self, request: &Value) -> anyhow::Result<String> {
        let name = request["TableName"].as_str().context("the CreateTable request has no TableName")?;
        self.run(request, Database::create_table)
            .with_context(|| format!("could not create table {name}"))?;
        let schema = request["KeySchema"].as_array().into_iter().flatten();
        let keys = schema.filter_map(|key| key["AttributeName"].as_str()).map(str::to_owned).collect();
        lock(&self.keys).insert(name.to_owned(), keys);
        Ok(table_arn(name))
    }

    /// Returns every item of a table as DynamoDB JSON (`{"id": {"S": "a"}}`), without counting it as usage.
    pub fn items(&self, table: &str) -> anyhow::Result<Vec<Value>> {
        let mut request = json!({ "TableName": table });
        let mut items = Vec::new();
        loop {
            let mut page =
                self.run(&request, Database::scan).with_context(|| format!("could not scan {table}"))?;
            items.extend(page["Items"].as_array_mut().map(std::mem::take).unwrap_or_default());
            match page["LastEvaluatedKey"].take() {
                Value::Null => return Ok(items),
                key => request["ExclusiveStartKey"] = key,
            }
        }
    }

    pub fn usage(&self) -> Usage {
        *lock(&self.usage)
    }

    pub fn reset_usage(&self) {
        *lock(&self.usage) = Usage::default();
    }

    fn run<I: DeserializeOwned, O: Serialize>(&self, input: &Value, action: Action<I, O>) -> ApiResult {
        Ok(json!(action(&self.database, parse(input)?)?))
    }

    /// Runs an action, and returns its output and the capacity units that it consumed.
    fn metered<I: DeserializeOwned, O: Serialize>(
        &self,
        input: &mut Value,
        action: Action<I, O>,
    ) -> ApiResult<(Value, f64)> {
        let wanted = matches!(input["ReturnConsumedCapacity"].as_str(), Some("TOTAL" | "INDEXES"));
        if !wanted {
            input["ReturnConsumedCapacity"] = "TOTAL".into();
        }
        let mut output = self.run(input, action)?;
        let units = output["ConsumedCapacity"]["CapacityUnits"].as_f64().expect("capacity was asked for");
        if !wanted {
            remove(&mut output, "ConsumedCapacity");
        }
        Ok((output, units))
    }

    fn read<I: DeserializeOwned, O: Serialize>(&self, mut input: Value, action: Action<I, O>) -> ApiResult {
        let (output, units) = self.metered(&mut input, action)?;
        let mut usage = lock(&self.usage);
        usage.reads += 1;
        usage.read_units += units;
        Ok(output)
    }

    fn write<I: DeserializeOwned, O: Serialize>(&self, mut input: Value, action: Action<I, O>) -> ApiResult {
        // A failed condition is billed by the stored item's size, so the write always asks for that item.
        let asked = std::mem::replace(&mut input["ReturnValuesOnConditionCheckFailure"], "ALL_OLD".into());
        let result = self.metered(&mut input, action);
        let mut usage = lock(&self.usage);
        let (result, units) = match result {
            Ok((output, units)) => (Ok(output), units),
            Err(mut error) if is_failed_condition(&error) => {
                let units = write_capacity_units(size(&error.body["Item"]).max(size(&input["Item"])));
                if asked != "ALL_OLD" {
                    remove(&mut error.body, "Item");
                }
                usage.failed_conditions += 1;
                (Err(error), units)
            }
            Err(error) => return Err(error),
        };
        usage.writes += 1;
        usage.write_units += units;
        result
    }

    /// Updates an item. If the item is new, dynoxide returns its key as the old item, but DynamoDB does not.
    fn update(&self, input: Value) -> ApiResult {
        let bare_key = (input["ReturnValues"] == "ALL_OLD").then(|| input["Key"].clone());
        let mut output = self.write(input, Database::update_item)?;
        if bare_key.is_some_and(|key| output["Attributes"] == key) {
            remove(&mut output, "Attributes");
        }
        Ok(output)
    }
}

type Action<I, O> = fn(&Database, I) -> dynoxide::Result<O>;

impl JsonApi for DynamoDb {
    fn intent(&self, operation: &str, input: &Value) -> Intent {
        let action = format!("dynamodb:{operation}");
        let table = input["TableName"].as_str().unwrap_or_default();
        let resource = match input["IndexName"].as_str() {
            Some(index) => format!("{}/index/{index}", table_arn(table)),
            None => table_arn(table),
        };
        let item = input.get("Key").unwrap_or(&input["Item"]);
        let keys = lock(&self.keys);
        let key = keys.get(table).into_iter().flatten();
        let key = key.filter_map(|name| item[name]["S"].as_str().or(item[name]["N"].as_str()));
        let description = std::iter::once(action.as_str()).chain(key).collect::<Vec<_>>().join(" ");
        Intent { description, access: Access::new(action, resource), implied: Vec::new() }
    }

    fn call(&self, operation: &str, input: Value) -> ApiResult {
        match operation {
            "GetItem" => self.read(input, Database::get_item),
            "Query" => self.read(input, Database::query),
            "Scan" => self.read(input, Database::scan),
            "PutItem" => self.write(input, Database::put_item),
            "UpdateItem" => self.update(input),
            "DeleteItem" => self.write(input, Database::delete_item),
            "DescribeTable" => self.run(&input, Database::describe_table),
            _ => Err(ApiError::unknown_operation(operation)),
        }
    }
}

impl From<DynoxideError> for ApiError {
    fn from(error: DynoxideError) -> Self {
        Self {
            status: StatusCode::from_u16(error.status_code()).expect("dynoxide gives a valid status"),
            body: serde_json::from_str(&error.to_json()).expect("dynoxide gives valid JSON"),
        }
    }
}

fn table_arn(name: &str) -> String {
    arn("dynamodb", &format!("table/{name}"))
}

fn is_failed_condition(error: &ApiError) -> bool {
    error.body["__type"].as_str().is_some_and(|code| code.ends_with("ConditionalCheckFailedException"))
}

fn size(item: &Value) -> usize {
    parse::<Item>(item).map_or(0, |item| item_size(&item))
}

fn remove(object: &mut Value, field: &str) {
    if let Some(object) = object.as_object_mut() {
        object.remove(field);
    }
}
