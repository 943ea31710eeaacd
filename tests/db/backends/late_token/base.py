"""A pooling backend that adds its password only as it connects."""

from dj_db_conn_pool.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params):
        return super().get_new_connection(conn_params | {"password": self.settings_dict["TOKEN"]})
