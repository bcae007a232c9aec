use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::config::Builder;
use aws_sdk_dynamodb::config::retry::RetryConfig;
use aws_sdk_dynamodb::operation::put_item::PutItemError;
use aws_sdk_dynamodb::operation::put_item::builders::PutItemFluentBuilder;
use aws_sdk_dynamodb::operation::query::builders::QueryFluentBuilder;
use aws_sdk_dynamodb::operation::update_item::builders::UpdateItemFluentBuilder;
use aws_sdk_dynamodb::types::{AttributeValue, ReturnValue, ReturnValuesOnConditionCheckFailure};
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::faults::Fault;
use serde_json::json;

use super::{assert_refused, sdk};

struct Table {
    aws: Aws,
    client: Client,
}

impl Table {
    fn new() -> Self {
        let aws = Aws::start(host::idle());
        let keys = |sort| json!([{ "AttributeName": "pk", "KeyType": "HASH" }, { "AttributeName": sort, "KeyType": "RANGE" }]);
        let attributes =
            ["pk", "sk", "live"].map(|name| json!({ "AttributeName": name, "AttributeType": "S" }));
        let table = json!({
            "TableName": "records",
            "BillingMode": "PAY_PER_REQUEST",
            "AttributeDefinitions": attributes,
            "KeySchema": keys("sk"),
            "LocalSecondaryIndexes": [
                { "IndexName": "live", "KeySchema": keys("live"), "Projection": { "ProjectionType": "ALL" } },
            ],
        });
        aws.dynamodb().create_table(&table).unwrap();
        // This client replaces the shared retry setting with its own default.
        let config = Builder::from(&sdk(&aws)).retry_config(RetryConfig::disabled());
        Self { client: Client::from_conf(config.build()), aws }
    }

    fn put(&self, id: &str, bytes: usize) -> PutItemFluentBuilder {
        let put = self.client.put_item().table_name("records").item("pk", s("forge")).item("sk", s(id));
        put.item("padding", s(&"x".repeat(bytes)))
    }

    fn update(&self, id: &str, expression: &str) -> UpdateItemFluentBuilder {
        let update = self.client.update_item().table_name("records").key("pk", s("forge")).key("sk", s(id));
        update.update_expression(expression)
    }

    fn live(&self) -> QueryFluentBuilder {
        let query = self.client.query().table_name("records").index_name("live").consistent_read(true);
        query.key_condition_expression("pk = :pk").expression_attribute_values(":pk", s("forge"))
    }

    /// Returns the read and write units that were used since the last call.
    fn bill(&self) -> (f64, f64) {
        let usage = self.aws.dynamodb().usage();
        self.aws.dynamodb().reset_usage();
        (usage.read_units, usage.write_units)
    }
}

fn s(text: &str) -> AttributeValue {
    AttributeValue::S(text.to_owned())
}

#[tokio::test]
async fn one_of_many_conditional_writers_wins_and_the_rest_may_see_its_item() {
    let table = Table::new();
    let claim = |owner: usize| {
        let put = table.put("job", 1).item("holder", s(&owner.to_string()));
        put.condition_expression("attribute_not_exists(pk)")
    };
    let blocker = |error: PutItemError| match error {
        PutItemError::ConditionalCheckFailedException(failed) => {
            failed.item.map(|item| item["holder"].clone())
        }
        other => panic!("{other:?}"),
    };
    let all_old = ReturnValuesOnConditionCheckFailure::AllOld;
    let claims =
        (0..20).map(|owner| claim(owner).return_values_on_condition_check_failure(all_old.clone()).send());
    let results = futures::future::join_all(claims).await;

    let winner = s(&results.iter().position(Result::is_ok).unwrap().to_string());
    let seen: Vec<_> =
        results.into_iter().filter_map(Result::err).map(|e| blocker(e.into_service_error())).collect();
    assert_eq!(seen, vec![Some(winner); 19]);
    assert_eq!(blocker(claim(99).send().await.unwrap_err().into_service_error()), None);
}

#[tokio::test]
async fn the_index_holds_only_items_with_its_key_in_order_and_by_page() {
    let table = Table::new();
    for (id, live) in [("a", "3"), ("b", "1"), ("c", "2"), ("d", "2")] {
        table.put(id, 1).item("live", s(live)).send().await.unwrap();
    }
    let done = table.update("b", "REMOVE live").return_values(ReturnValue::AllNew).send().await.unwrap();
    assert_eq!(done.attributes().map(|item| (item.get("live"), &item["padding"])), Some((None, &s("x"))));

    let items = table.live().limit(1).into_paginator().items().send().try_collect().await.unwrap();
    assert_eq!(items.iter().map(|item| item["live"].clone()).collect::<Vec<_>>(), ["2", "2", "3"].map(s));
    assert!(items.iter().all(|item| item.contains_key("padding")));
    assert_eq!(table.aws.dynamodb().items("records").unwrap().len(), 4);
}

#[tokio::test]
async fn units_are_metered_as_dynamodb_bills_them() {
    let table = Table::new();
    table.put("a", 2500).item("live", s("1")).send().await.unwrap();
    assert_eq!(table.bill(), (0.0, 6.0), "3 KB to the table and to the index");
    table.update("a", "SET live = :v").expression_attribute_values(":v", s("2")).send().await.unwrap();
    assert_eq!(table.bill(), (0.0, 9.0), "a moved index entry is a delete and a put");
    let failed =
        table.update("a", "REMOVE live").condition_expression("attribute_not_exists(pk)").send().await;
    assert_refused(failed, "ConditionalCheckFailedException");
    assert_eq!(table.bill(), (0.0, 3.0), "a failed condition costs the item's size");

    table.put("b", 2500).item("live", s("1")).send().await.unwrap();
    table.bill();
    assert_eq!(table.live().send().await.unwrap().consumed_capacity, None);
    assert_eq!(table.bill(), (2.0, 0.0), "a query rounds up its total");
    let get = table.client.get_item().table_name("records").key("pk", s("forge")).key("sk", s("a"));
    get.clone().send().await.unwrap();
    get.consistent_read(true).send().await.unwrap();
    assert_eq!(table.bill(), (1.5, 0.0), "an eventual read costs half");
}

#[tokio::test]
async fn invalid_writes_are_refused() {
    let table = Table::new();
    let set = |expression| table.update("a", expression).expression_attribute_values(":v", s("1")).send();
    assert_refused(set("SET state = :v").await, "reserved keyword");
    assert_refused(set("REMOVE live").await, "unused");
    assert_refused(set("SET sk = :v").await, "part of the key");
    assert_refused(table.put("a", 410_000).send().await, "ValidationException: ");
    assert_refused(table.put("a", 1).item("live", s("")).send().await, "ValidationException: ");
    assert_refused(table.put("a", 1).item("live", AttributeValue::Null(true)).send().await, "Type mismatch");
    assert_refused(
        table.put("a", 1).item("set", AttributeValue::Ss(vec![])).send().await,
        "ValidationException: ",
    );
    assert_refused(table.put("a", 1).table_name("other").send().await, "ResourceNotFoundException");
    assert!(table.aws.dynamodb().items("records").unwrap().is_empty());
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_has_still_happened() {
    let table = Table::new();
    table.aws.faults().inject("dynamodb:PutItem forge b", 1, Fault::LoseReply);
    table.put("a", 1).send().await.unwrap();
    assert_refused(table.put("b", 1).send().await, "no reply");
    assert_eq!(table.aws.dynamodb().items("records").unwrap().len(), 2);
}
