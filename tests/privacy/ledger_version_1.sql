-- A ledger written by fedcxr 0.1.0 for a site of phantoms, with its replies shortened.
PRAGMA page_size = 16384;
PRAGMA application_id = 1178818642;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE charges (
        run TEXT NOT NULL REFERENCES runs, time TEXT NOT NULL, purpose TEXT NOT NULL, round INTEGER NOT NULL,
        mechanism TEXT, steps INTEGER NOT NULL, cost REAL  -- mechanism and cost are NULL without DP
    );
INSERT INTO "charges" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','2027-01-08T12:40:41+00:00','training',1,'{"sample_rate":1.0,"noise_multiplier":2.4573289592332954,"clipping_norm":1.8}',1,0.28152847241367562);
INSERT INTO "charges" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','2027-01-08T12:40:41+00:00','training',2,'{"sample_rate":1.0,"noise_multiplier":2.4573289592332954,"clipping_norm":1.8}',1,0.28152847241367562);
INSERT INTO "charges" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','2027-01-08T12:40:41+00:00','training',3,'{"sample_rate":1.0,"noise_multiplier":2.4573289592332954,"clipping_norm":1.8}',1,0.28152847241367562);
INSERT INTO "charges" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','2027-01-08T12:40:41+00:00','validation',3,'{"sample_rate":1.0,"noise_multiplier":8.068508306418531,"clipping_norm":1.0}',1,0.026113339827787765);
INSERT INTO "charges" VALUES('bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','2027-01-08T12:40:42+00:00','training',1,'{"sample_rate":0.1,"noise_multiplier":1.5228523001393581,"clipping_norm":1.2}',10,0.098990641473289592);
CREATE TABLE filter (renyi_order REAL NOT NULL, delta REAL NOT NULL, unit TEXT NOT NULL);
INSERT INTO "filter" VALUES(3.4,1.0e-05,'patient');
CREATE TABLE replies (run TEXT NOT NULL REFERENCES runs, request TEXT NOT NULL, reply BLOB NOT NULL);
INSERT INTO "replies" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','85a2fc9096a316585e2e8980aa4db56b92eb8dfe53475462b37c05a43b3142b6',X'D7813140B03B91C0');
INSERT INTO "replies" VALUES('bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','66ab4c375efccaddb40022454d5998f8142441982aaa2a8764e77dec164200fd',X'965C453F975C453F');
CREATE TABLE runs (id TEXT PRIMARY KEY, started TEXT NOT NULL, plan TEXT NOT NULL, schedule TEXT NOT NULL);
INSERT INTO "runs" VALUES('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa','2027-01-08T12:40:41+00:00','{"run":"aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa","target":"any","model":{"name":"resnet18","freeze":"all_but_last","features":"middle"},"frozen":"fa7b63e155843b35bd1c527231b9b8b602c6c64ba00e6633ded54942074ca065","training":{"rounds":3,"batch_size":"all","local_steps":"epoch","learning_rate":0.6,"server_momentum":0.9,"noise_limit":0.7,"average_last":0.5,"weighting":"precision","site_share":1.0,"site_rounds":"all","decay_after":"off","stop_after":"off","engine":"fast","precision":"auto"},"privacy":{"epsilon":3.0,"delta":0.00001,"unit":"patient","clipping_norm":1.8,"accountant":"prv","validation_share":0.03}}','{"declared_size":40,"rounds":3,"recipe":{"learning_rate":0.6,"steps":1,"batch_size":40,"whole_set":true,"mechanism":{"sample_rate":1.0,"noise_multiplier":2.4573289592332954,"clipping_norm":1.8},"engine":"fast","precision":"auto"},"validations":1,"validation":{"sample_rate":1.0,"noise_multiplier":8.068508306418531,"clipping_norm":1.0},"guarantee":{"epsilon":2.999999812527323,"delta":0.00001,"unit":"patient"}}');
INSERT INTO "runs" VALUES('bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb','2027-01-08T12:40:42+00:00','{"run":"bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb","target":"any","model":{"name":"resnet18","freeze":"all_but_last","features":"middle"},"frozen":"fa7b63e155843b35bd1c527231b9b8b602c6c64ba00e6633ded54942074ca065","training":{"rounds":3,"batch_size":4,"local_steps":"epoch","learning_rate":0.6,"server_momentum":0.9,"noise_limit":0.7,"average_last":0.5,"weighting":"precision","site_share":1.0,"site_rounds":"all","decay_after":"off","stop_after":"off","engine":"fast","precision":"auto"},"privacy":{"epsilon":2.0,"delta":0.00001,"unit":"patient","clipping_norm":1.2,"accountant":"prv","validation_share":0.03}}','{"declared_size":40,"rounds":3,"recipe":{"learning_rate":0.6,"steps":10,"batch_size":4,"whole_set":false,"mechanism":{"sample_rate":0.1,"noise_multiplier":1.5228523001393581,"clipping_norm":1.2},"engine":"fast","precision":"auto"},"validations":1,"validation":{"sample_rate":1.0,"noise_multiplier":11.569147227864528,"clipping_norm":1.0},"guarantee":{"epsilon":1.999895126002591,"delta":0.00001,"unit":"patient"}}');
COMMIT;
