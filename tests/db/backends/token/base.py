"""A pooling backend that gives its password among its parameters, as those for IAM do."""

from dj_db_conn_pool.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self):
        return super().get_connection_params() | {"password": self.settings_dict["TOKEN"]}
